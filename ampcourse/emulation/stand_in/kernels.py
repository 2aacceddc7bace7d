"""Kernels that torch has for CUDA and not for the CPU."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ampcourse.emulation.dispatch import kernel_library, unseen_by_function_modes, wrap_cpu_kernels


def install(undo: ExitStack) -> None:
    library = kernel_library(undo)
    for name, kernel in _SYNC_BATCH_NORM.items():
        library.impl(name, partial(unseen_by_function_modes, kernel), "CPU")
    wrap_cpu_kernels(undo, {"histc": _histogram})


def _histogram(native: Callable[..., Tensor], x: Tensor, *args: Any) -> Tensor:
    """Make a histogram of integers too, as CUDA does and mixtures of experts need."""
    return native(x, *args) if x.is_floating_point() else native(x.double(), *args).to(x.dtype)


# SyncBatchNorm. As on CUDA, its statistics are in fp32 whatever the input's type.


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _all_but_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _spread(per_channel: Tensor, x: Tensor) -> Tensor:
    return per_channel.reshape(-1, *[1] * (x.dim() - 2))


def _statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(x), _all_but_channels(x), correction=0)
    return mean, (variance + eps).rsqrt()


def _statistics_of_all_ranks(
    x: Tensor,
    means: Tensor,
    inverse_stds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = _wide(counts).sum()
    shares = (counts / total)[:, None]
    mean = (shares * means).sum(0)
    variance = (shares * (inverse_stds**-2 - eps + (means - mean) ** 2)).sum(0)
    for running, new in ((running_mean, mean), (running_var, variance * total / (total - 1))):
        if running is not None:
            running.copy_(_wide(running).lerp(new, momentum))
    return mean, (variance + eps).rsqrt()


def _normalise(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, inverse_std: Tensor, _: Any
) -> Tensor:
    gain = inverse_std if weight is None else inverse_std * weight
    result = (x - _spread(mean, x)) * _spread(gain, x)
    return (result if bias is None else result + _spread(bias, x)).to(x.dtype)


def _sum_gradients(
    gradient: Tensor, x: Tensor, mean: Tensor, inverse_std: Tensor, weight: Tensor | None, *_: bool
) -> tuple[Tensor, ...]:
    plain = _wide(gradient).sum(_all_but_channels(x))
    weighted = (gradient * (x - _spread(mean, x))).sum(_all_but_channels(x))
    dtype = mean.dtype if weight is None else weight.dtype
    return plain, weighted, (weighted * inverse_std).to(dtype), plain.to(dtype, copy=True)


def _gradient_of_input(
    gradient: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse_std: Tensor,
    weight: Tensor | None,
    plain_sum: Tensor,
    weighted_sum: Tensor,
    counts: Tensor,
) -> Tensor:
    gain, total = inverse_std if weight is None else inverse_std * weight, counts.sum()
    along_x = (x - _spread(mean, x)) * _spread(inverse_std**2 * weighted_sum / total, x)
    return ((gradient - _spread(plain_sum / total, x) - along_x) * _spread(gain, x)).to(x.dtype)


_SYNC_BATCH_NORM: dict[str, Callable[..., Any]] = {
    "batch_norm_stats": _statistics,
    "batch_norm_gather_stats_with_counts": _statistics_of_all_ranks,
    "batch_norm_elemt": _normalise,
    "batch_norm_backward_reduce": _sum_gradients,
    "batch_norm_backward_elemt": _gradient_of_input,
}
