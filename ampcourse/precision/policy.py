"""What a mixed-precision recipe decides."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from ampcourse._names import did_you_mean

LossScale = float | Literal["dynamic"] | None

_DTYPES = {
    **dict.fromkeys(("float16", "fp16", "half"), torch.float16),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float32", "fp32", "float"), torch.float32),
}


@dataclass(frozen=True)
class Policy:
    """The default changes nothing. A field that is None leaves its part alone."""

    weights: torch.dtype | None = None
    autocast: torch.dtype | None = None
    outputs: torch.dtype | None = None
    float_norms: tuple[type[nn.Module], ...] = ()
    master_weights: bool = False
    loss_scale: LossScale = None

    @property
    def is_16_bit(self) -> bool:
        return self.autocast is not None or self.weights not in (None, torch.float32)


def autocast_policy(dtype: torch.dtype | str) -> Policy:
    """Native AMP. bf16 has the range of fp32, so it needs no loss scale."""
    chosen = parse_dtype(dtype)
    return Policy(autocast=chosen, loss_scale="dynamic" if chosen == torch.float16 else None)


def parse_dtype(value: Any, argument: str = "dtype", allow_fp32: bool = False) -> torch.dtype:
    allowed = ["float16", "bfloat16", *(["float32"] if allow_fp32 else [])]
    dtype = _DTYPES.get(str(value).lower().removeprefix("torch."))
    if dtype is None or (dtype == torch.float32 and not allow_fp32):
        near = did_you_mean(value, allowed) if dtype is None and isinstance(value, str) else ""
        raise ValueError(f"{argument} is {value!r}.{near} Use {' or '.join(allowed)}.")
    return dtype


def parse_loss_scale(value: Any) -> LossScale:
    if value is None or str(value).lower() == "dynamic":
        return value and "dynamic"
    try:
        scale = float(value)
    except (TypeError, ValueError):
        scale = math.nan
    if isinstance(value, bool) or not 0 < scale <= torch.finfo(torch.float32).max:
        raise ValueError(f'loss_scale is {value!r}. Use "dynamic" or a positive number.')
    return scale
