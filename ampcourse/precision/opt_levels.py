"""Apex's four levels, as policies."""

from typing import Any

import torch

from ampcourse._names import did_you_mean
from ampcourse.precision.conversion import BATCH_NORMS
from ampcourse.precision.policy import Policy, autocast_policy, parse_dtype, parse_loss_scale

LEVELS = ("O0", "O1", "O2", "O3")
OVERRIDES = ("keep_batchnorm_fp32", "master_weights", "loss_scale", "dtype")


def parse_level(value: Any) -> str:
    level = str(value).strip().upper()
    if level in LEVELS:
        return level
    allowed = 'Use "O0", "O1", "O2" or "O3" (the letter O).'
    if len(level) == 2 and level[0] == "0":
        near = did_you_mean(f"O{level[1]}", LEVELS) if f"O{level[1]}" in LEVELS else ""
        raise ValueError(f'opt_level "{value}" starts with the digit zero. {allowed}{near}')
    raise ValueError(f'opt_level "{value}" is not a level. {allowed}{did_you_mean(level, LEVELS)}')


def level_policy(
    opt_level: Any = "O1",
    keep_batchnorm_fp32: Any = None,
    master_weights: Any = None,
    loss_scale: Any = None,
    dtype: Any = torch.float16,
    cast_model_type: Any = None,
) -> Policy:
    """Return the policy of an Apex level. An argument that is not None overrides the level."""
    level, low = parse_level(opt_level), parse_dtype(dtype)
    flags = {"keep_batchnorm_fp32": keep_batchnorm_fp32, "master_weights": master_weights}
    for name, value in flags.items():
        if value is not None and level == "O1":
            raise ValueError(
                f"{name}={value!r} does not go with O1, where all weights stay fp32 and are their "
                "own masters. Leave it out, or use O2."
            )
    keep_norms, masters = (_parse_flag(name, value, level == "O2") for name, value in flags.items())
    scale = parse_loss_scale(loss_scale)
    if scale is None:
        scale = autocast_policy(low).loss_scale if level in ("O1", "O2") else 1.0
    weights = {"O0": torch.float32, "O1": None}.get(level, low)
    if cast_model_type is False:
        weights = None
    elif cast_model_type is not None:
        chosen = parse_dtype(cast_model_type, "cast_model_type", allow_fp32=True)
        if level == "O1" and chosen != torch.float32:
            raise ValueError(
                f"cast_model_type={cast_model_type!r} does not go with O1, where all weights stay "
                "fp32. Leave it out, or use O2."
            )
        weights = None if level == "O1" else chosen
    return Policy(
        weights=weights,
        autocast=low if level == "O1" else None,
        # Apex's O1 also patched the loss functions. fp32 outputs protect a loss without that.
        outputs=None if level == "O0" and weights in (None, torch.float32) else torch.float32,
        float_norms=BATCH_NORMS if keep_norms else (),
        master_weights=masters,
        loss_scale=scale,
    )


def _parse_flag(name: str, value: Any, default: bool) -> bool:
    if value is None:
        return default
    if str(value).lower() not in ("true", "false"):
        raise ValueError(f'{name} is {value!r}. Use True, False, "True", "False" or None.')
    return str(value).lower() == "true"
