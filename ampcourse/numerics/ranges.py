"""How the values of a tensor fit into the range of a float format."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from ampcourse.numerics.formats import FormatLike, float_format
from ampcourse.numerics.rounding import round_to, spacing


@dataclass(frozen=True)
class RangeStats:
    """What rounding to a format would do. Each element is counted exactly once.

    Attributes:
        zero: How many are zero already.
        underflow: How many would round to zero.
        subnormal: How many would be kept with fewer digits.
        normal: How many would be kept with all of the format's digits.
        overflow: How many are too large for the format.
        nonfinite: How many are inf or NaN already.
    """

    zero: int
    underflow: int
    subnormal: int
    normal: int
    overflow: int
    nonfinite: int


def flatten(tensors: torch.Tensor | Iterable[torch.Tensor]) -> torch.Tensor:
    """All elements of one or several tensors, as one float64 vector on the CPU."""
    parts = [tensors] if isinstance(tensors, torch.Tensor) else tensors
    vectors = [part.detach().to_dense().cpu().double().flatten() for part in parts]
    return torch.cat(vectors) if vectors else torch.empty(0, dtype=torch.float64)


def range_stats(tensors: torch.Tensor | Iterable[torch.Tensor], format: FormatLike) -> RangeStats:
    """Count the elements that `format` would lose, keep with fewer digits, or keep in full.

    `zero` and `nonfinite` count what is so already, before any rounding.

    Args:
        tensors: One tensor, or several.
        format: A name such as "fp16" or "e4m3", a torch dtype, or a FloatFormat.

    Example:
        >>> assert ampcourse.range_stats(torch.tensor([1e-9, 1.0]), "fp16").underflow == 1
    """
    target = float_format(format)
    values = flatten(tensors)
    finite = values[values.isfinite()].abs()
    nonzero = finite[finite > 0]
    gap = spacing(nonzero, target)
    # Formats without infinity saturate, so the rounded value alone would hide an overflow.
    overflows = (nonzero / gap).round() * gap > target.max
    kept = round_to(nonzero[~overflows], target)
    return RangeStats(
        zero=len(finite) - len(nonzero),
        underflow=int((kept == 0).sum()),
        subnormal=int(((kept > 0) & (kept < target.smallest_normal)).sum()),
        normal=int((kept >= target.smallest_normal).sum()),
        overflow=int(overflows.sum()),
        nonfinite=len(values) - len(finite),
    )
