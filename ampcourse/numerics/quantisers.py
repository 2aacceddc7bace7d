"""Store a tensor in 8 or 4 bits a value, with a scale for each block of its last dimension."""

from dataclasses import dataclass
from typing import Literal

import torch

from ampcourse._names import did_you_mean
from ampcourse.numerics.rounding import round_to

Scheme = Literal["int8", "nf4", "mxfp4", "nvfp4"]

_LARGEST_E2M1, _LARGEST_E4M3, _SMALLEST_NORMAL_E4M3 = 6.0, 448.0, 2.0**-6


@dataclass(frozen=True)
class _Layout:
    element_bits: int
    scale_bytes: int
    block_size: int | None  # None is a whole row.
    tensor_scale_bytes: int = 0


_LAYOUTS = {
    "int8": _Layout(8, 4, None),
    "nf4": _Layout(4, 4, 64),
    "mxfp4": _Layout(4, 1, 32),
    "nvfp4": _Layout(4, 1, 16, tensor_scale_bytes=4),
}


@dataclass(frozen=True, eq=False)
class Quantised:
    """What `quantise` returns. The tensors are fp32, and hold only values that the scheme has.

    Attributes:
        scheme: Its name, such as "nf4".
        elements: The values before scaling, with the shape (..., blocks, block size).
        scales: One for each block, with the shape (..., blocks, 1).
        tensor_scale: A further factor for all blocks. It is 1 except in NVFP4.
        dtype: The type of the tensor that was quantised.

    Example:
        >>> stored = ampcourse.quantise(torch.randn(2, 64), "mxfp4")
        >>> assert stored.scales.shape == (2, 2, 1)
    """

    scheme: Scheme
    elements: torch.Tensor
    scales: torch.Tensor
    tensor_scale: torch.Tensor
    dtype: torch.dtype

    def dequantise(self) -> torch.Tensor:
        """The values that it stands for, in the shape and type of the original."""
        values = (self.elements * (self.scales * self.tensor_scale)).flatten(-2)
        # A scale that was rounded up can carry the largest value just beyond the type's range.
        largest = min(torch.finfo(self.dtype).max, torch.finfo(values.dtype).max)
        return values.clamp(-largest, largest).to(self.dtype)

    @property
    def nbytes(self) -> int:
        """The bytes that it would take when packed, scales included."""
        layout = _LAYOUTS[self.scheme]
        packed = (self.elements.numel() * layout.element_bits + 7) // 8
        return packed + self.scales.numel() * layout.scale_bytes + layout.tensor_scale_bytes


def quantise(x: torch.Tensor, scheme: Scheme, block_size: int | None = None) -> Quantised:
    """Cut the last dimension into blocks, scale each to fit the scheme's values, and round.

    No gradient flows through it. A block with inf or NaN comes back as NaN, and in NVFP4, whose
    blocks share a scale, the whole tensor does.

    Args:
        x: A floating-point tensor, whose last dimension is a multiple of the block size.
        scheme: "int8", "nf4", "mxfp4" or "nvfp4".
        block_size: By default a whole row in int8, 64 in NF4, 32 in MXFP4 and 16 in NVFP4.

    Example:
        >>> stored = ampcourse.quantise(torch.randn(2, 64), "nf4")
    """
    blocks = _blocks_of(x, scheme, block_size)
    largest = blocks.abs().amax(-1, keepdim=True)
    largest = largest.where(largest.isfinite(), torch.nan)
    tensor_scale = largest.new_ones(())
    if scheme == "int8":
        scales = largest / 127
        elements = _divided(blocks, scales).round().clamp(-127, 127)
    elif scheme == "nf4":
        scales, values = largest, nf4_values().to(x.device)
        elements = values[torch.bucketize(_divided(blocks, scales), (values[:-1] + values[1:]) / 2)]
    else:
        if scheme == "mxfp4":
            # By the OCP's rule the largest value lands from 4 to 8, so it may be cut off at 6.
            exponents = (largest.frexp().exponent - 3).clamp(min=-127)
            scales = torch.exp2(exponents.float()).where(largest.isfinite(), torch.nan)
        else:
            tensor_scale = largest.max() / (_LARGEST_E4M3 * _LARGEST_E2M1)
            wanted = _divided(largest / _LARGEST_E2M1, tensor_scale)
            scales = round_to(wanted.clamp(_SMALLEST_NORMAL_E4M3, _LARGEST_E4M3), "e4m3")
        elements = round_to(_divided(blocks, scales * tensor_scale), "e2m1")
    return Quantised(scheme, elements, scales, tensor_scale, x.dtype)


def nf4_values() -> torch.Tensor:
    """NF4's 16 values from -1 to 1: zero, and evenly spaced quantiles of a normal distribution.

    Example:
        >>> assert len(ampcourse.nf4_values()) == 16
    """
    outermost = 0.9677083  # The quantile that becomes 1. It is QLoRA's choice.
    below, above = (
        torch.special.ndtri(torch.linspace(0.5, outermost, count, dtype=torch.float64))
        for count in (8, 9)
    )
    return (torch.cat([-below[1:].flip(0), above]) / above[-1]).float()


def _blocks_of(x: torch.Tensor, scheme: str, block_size: int | None) -> torch.Tensor:
    if scheme not in _LAYOUTS:
        raise ValueError(
            f"{scheme!r} is not a known scheme.{did_you_mean(str(scheme), _LAYOUTS)} "
            f"Use {', '.join(_LAYOUTS)}."
        )
    if not (x.is_floating_point() and x.dim() and x.numel()):
        raise ValueError(
            f"x is {x.dtype} with the shape {tuple(x.shape)}. Give a floating-point tensor that "
            "has a dimension and is not empty."
        )
    size = (_LAYOUTS[scheme].block_size or x.shape[-1]) if block_size is None else block_size
    if size < 1 or x.shape[-1] % size:
        raise ValueError(
            f"The last dimension has {x.shape[-1]} values, which is no multiple of the block size "
            f"{size}. Flatten or pad x, or give another block_size."
        )
    return x.detach().float().contiguous().unflatten(-1, (-1, size))


def _divided(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Divide values by their scales. A block of zeros has the scale 0, and stays zeros."""
    return values / scales.where(scales != 0, 1)
