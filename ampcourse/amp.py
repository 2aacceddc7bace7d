"""Apex's `amp` interface: `from ampcourse import amp` in place of `from apex import amp`."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from ampcourse._names import refuse_unknown
from ampcourse._torch_internals import SCALER_GOOD_STEPS_KEY
from ampcourse.precision.applying import set_up
from ampcourse.precision.backward import scaled_loss
from ampcourse.precision.cast_functions import (
    disable_casts,
    float_function,
    half_function,
    promote_function,
    register_float_function,
    register_half_function,
    register_promote_function,
)
from ampcourse.precision.foreign import as_optimizer
from ampcourse.precision.model import CASTS
from ampcourse.precision.opt_levels import OVERRIDES, level_policy, parse_level
from ampcourse.precision.optimizer import MixedOptimizer
from ampcourse.precision.policy import Policy, parse_dtype
from ampcourse.precision.scaler import MIN_SCALE, LossScaler
from ampcourse.precision.torch_amp import config_as_dict

__all__ = [
    "disable_casts",
    "float_function",
    "half_function",
    "initialize",
    "load_state_dict",
    "master_params",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "scale_loss",
    "state_dict",
]

_OTHER_ARGUMENTS = (
    *("cast_model_type", "cast_model_outputs", "num_losses", "verbosity"),
    *("min_loss_scale", "max_loss_scale"),
)


@dataclasses.dataclass
class _Latest:
    """Holds the loss scalers of the latest `initialize`, for `state_dict` and `load_state_dict`."""

    scalers: list[LossScaler] | None = None


_latest = _Latest()


def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | str | None = None,
    loss_scale: float | str | None = None,
    *,
    dtype: torch.dtype | str = torch.float16,
    cast_model_type: torch.dtype | bool | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float | None = None,
    verbosity: int = 0,
    **unsupported: Any,
) -> Any:
    """Convert the models in place, and return them with the optimizers to use from now on.

    Each of `models` and `optimizers` is one or a list, and comes back likewise. Without optimizers,
    only the models come back.

    Args:
        models: One model or a list.
        optimizers: One optimizer, a list, or None.
        enabled: False leaves everything in fp32.
        opt_level: "O0" is fp32, "O1" autocast, "O2" 16 bits with masters, and "O3" without.
        keep_batchnorm_fp32: Whether BatchNorm stays in fp32. None follows the level.
        master_weights: Whether the optimizer steps fp32 copies. None follows the level.
        loss_scale: "dynamic" or a number. None follows the level.
        dtype: torch.float16 or torch.bfloat16.
        cast_model_type: The type of the weights, in place of the level's.
        cast_model_outputs: The type of the outputs, in place of fp32.
        num_losses: How many losses get a scale of their own.
        min_loss_scale: The floor of a dynamic scale.
        max_loss_scale: Its ceiling.
        verbosity: Above 0, it prints the settings.

    Example:
        >>> model, optimizer = amp.initialize(model, optimizer, opt_level="O2")
    """
    refuse_unknown(
        unsupported, ("opt_level", "enabled", *OVERRIDES, *_OTHER_ARGUMENTS), "initialize"
    )
    if isinstance(num_losses, bool) or not (isinstance(num_losses, int) and num_losses > 0):
        raise ValueError(f"num_losses is {num_losses!r}. Use a positive integer.")
    policy = level_policy(
        opt_level, keep_batchnorm_fp32, master_weights, loss_scale, dtype, cast_model_type
    )
    if cast_model_outputs is not None:
        outputs = parse_dtype(cast_model_outputs, "cast_model_outputs", allow_fp32=True)
        policy = dataclasses.replace(policy, outputs=outputs)
    given = [] if optimizers is None else list(map(as_optimizer, _as_list(optimizers)))
    if enabled:
        wrapped = set_up(
            _as_list(models),
            given,
            policy,
            num_losses,
            min_scale=MIN_SCALE if min_loss_scale is None else min_loss_scale,
            max_scale=math.inf if max_loss_scale is None else max_loss_scale,
        )
        if verbosity:
            print(f"amp: {parse_level(opt_level)}, {policy}")
    else:
        # Nothing changes, but the loop can still use scale_loss and step_was_skipped.
        wrapped = set_up([], given, Policy(), num_losses)
    unused = [LossScaler("cpu", enabled=False)] * num_losses
    _latest.scalers = wrapped[0].scalers if wrapped else unused
    CASTS.dtype = policy.autocast if enabled else None
    if optimizers is None:
        return models
    return models, wrapped if isinstance(optimizers, list | tuple) else wrapped[0]


@contextmanager
def scale_loss(
    loss: torch.Tensor,
    optimizers: Any = None,
    delay_unscale: bool = False,
    *,
    loss_id: int = 0,
    **others: Any,
) -> Iterator[torch.Tensor]:
    """Yield the scaled loss. On leaving, its gradients are unscaled and added to earlier ones.

    `delay_unscale=True` leaves that to a later call or to the step, as DDP's `no_sync` needs.
    `loss_id` chooses one of the `num_losses` scales. An overflow skips all of `optimizers`.

    Args:
        loss: A tensor of one element.
        optimizers: One that `initialize` returned, or a list.
        delay_unscale: Whether the gradients stay scaled for now.
        loss_id: The number of this loss, from 0.

    Example:
        >>> model, optimizer = amp.initialize(model, optimizer)
        >>> with amp.scale_loss(model(images).mean(), optimizer) as scaled:
        ...     scaled.backward()
    """
    optimizers = others.pop("optimizer", optimizers)
    refuse_unknown(others, ("optimizers", "delay_unscale", "loss_id"), "scale_loss")
    wrapped = _as_list(optimizers)
    if not wrapped or not all(isinstance(optimizer, MixedOptimizer) for optimizer in wrapped):
        raise TypeError(
            "scale_loss needs the optimizer that amp.initialize returned: "
            "model, optimizer = amp.initialize(model, optimizer, ...)"
        )
    scalers = wrapped[0].scalers
    if any(optimizer.scalers != scalers for optimizer in wrapped):
        raise ValueError("These optimizers have different scales. Initialise them in one call.")
    if loss_id not in range(len(scalers)):
        raise ValueError(
            f"loss_id is {loss_id!r}, but amp.initialize had num_losses={len(scalers)}. "
            "The losses count from 0."
        )
    scaler, wide = scalers[loss_id], loss.to(torch.promote_types(loss.dtype, torch.float32))
    with scaled_loss(wide, scaler) as scaled:
        yield scaled
    if not delay_unscale:
        MixedOptimizer.unscale_together(wrapped)
        for other in scaler.optimizers:  # Such as a GAN's critic, after the generator's loss
            other.unscale(checks=False)


def master_params(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    """The tensors that the optimizer steps, with their true gradients: the ones to clip.

    Args:
        optimizer: One that `initialize` returned.

    Example:
        >>> model, optimizer = amp.initialize(model, optimizer, opt_level="O2")
        >>> torch.nn.utils.clip_grad_norm_(list(amp.master_params(optimizer)), 1.0)
    """
    if isinstance(optimizer, MixedOptimizer):
        optimizer.unscale()
    return (tensor for group in optimizer.param_groups for tensor in group["params"])


def state_dict() -> dict[str, dict[str, Any]]:
    """Return the scale of each loss of the latest `initialize`.

    The optimizer's own state dict has the first of them, along with any master weights.

    Example:
        >>> model, optimizer = amp.initialize(model, optimizer)
        >>> assert amp.state_dict()["loss_scaler0"]["loss_scale"] == 65536
    """
    states = {name: scaler.state_dict() for name, scaler in _latest_scalers().items()}
    return {
        name: {"loss_scale": s.get("scale", 1.0), "unskipped": s.get(SCALER_GOOD_STEPS_KEY, 0)}
        for name, s in states.items()
    }


def load_state_dict(state_dict: dict[str, dict[str, Any]]) -> None:
    """Restore the loss scales of the latest `initialize`.

    Args:
        state_dict: What `amp.state_dict` returned.

    Example:
        >>> model, optimizer = amp.initialize(model, optimizer)
        >>> amp.load_state_dict({"loss_scaler0": {"loss_scale": 128.0, "unskipped": 0}})
    """
    scalers = _latest_scalers()
    refuse_unknown(state_dict, scalers, "amp.load_state_dict")
    if any(set(state_dict.get(name, {})) != {"loss_scale", "unskipped"} for name in scalers):
        raise ValueError(
            f"{state_dict!r} is not a state that amp.state_dict() gives with "
            f"num_losses={len(scalers)}."
        )
    for name, scaler in scalers.items():
        if state := scaler.state_dict():
            saved = state_dict[name]
            state |= {"scale": saved["loss_scale"], SCALER_GOOD_STEPS_KEY: saved["unskipped"]}
            scaler.load_state_dict(state)


def convert_to_apex_amp(model: Any, optimizer: Optimizer, amp_config: Any = None) -> Any:
    """ColossalAI's way to `initialize`, whose arguments are in the mapping `amp_config`.

    It returns (model, optimizer), and that optimizer's `backward(loss)` leaves true gradients.

    Args:
        model: It is converted in place.
        optimizer: Its optimizer.
        amp_config: The other arguments of `amp.initialize`.

    Example:
        >>> model, optimizer = ampcourse.convert_to_apex_amp(model, optimizer, {"opt_level": "O2"})
    """
    return initialize(model, optimizer, **config_as_dict(amp_config))


def _latest_scalers() -> dict[str, LossScaler]:
    if _latest.scalers is None:
        raise RuntimeError("There is no loss scale yet. Call amp.initialize first.")
    return {f"loss_scaler{number}": scaler for number, scaler in enumerate(_latest.scalers)}


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]
