"""Sums into indexed places, which CUDA adds one term at a time and rounds after each.

Such a sum stalls: in fp16, 2048 + 1 is 2048. A GPU's atomic additions come in any order. Here they
come in the order of the terms. Sources are files of PyTorch's aten/src/ATen/native/cuda.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ampcourse._torch_internals import antialiased_bicubic, antialiased_bilinear
from ampcourse.emulation.dispatch import Kernel, forms
from ampcourse.numerics.formats import SIXTEEN_BITS

# With rows no longer than a warp, indexing adds up the terms of each place in fp32 first.
_WARP = 32
aten = torch.ops.aten

# Along one dimension: each pixel's first source and its weight, its second, and so on
Taps = list[tuple[Tensor, Tensor]]


def _add_terms(total: Tensor, dim: int, index: Tensor, terms: Tensor) -> None:
    """Add the terms into `total` as scatter_add_ does, but round after each term.

    The CPU's `put_` rounds that way, and takes flat positions.
    """
    total, index, terms = torch.atleast_1d(total, index, terms)
    dim %= total.dim()
    positions = index.long() * math.prod(total.shape[dim + 1 :])
    for other in set(range(total.dim())) - {dim}:
        steps = torch.arange(index.shape[other]) * math.prod(total.shape[other + 1 :])
        positions += steps.view(-1, *[1] * (total.dim() - other - 1))
    total.put_(positions, terms[tuple(map(slice, index.shape))], accumulate=True)


def index_add(total: Tensor, dim: int, index: Tensor, terms: Tensor, alpha: float = 1) -> None:
    total, terms = torch.atleast_1d(total, terms * alpha)
    dim %= total.dim()
    if torch.are_deterministic_algorithms_enabled():
        aten.index_put_(total, [*[None] * dim, index.reshape(-1)], terms, True)
    else:
        spread = index.reshape(-1, *[1] * (total.dim() - dim - 1)).expand_as(terms)
        _add_terms(total, dim, spread, terms)


def scatter_add(total: Tensor, dim: int, index: Tensor, terms: Tensor) -> None:
    if torch.are_deterministic_algorithms_enabled() and _scattered_together(dim, index) <= _WARP:
        total.copy_(total.float().scatter_add_(dim, index, terms.float()))
    else:
        _add_terms(total, dim, index, terms)


def _scattered_together(dim: int, index: Tensor) -> int:
    """The length of the rows that a deterministic scatter indexes: 1 unless `index` is expanded."""
    dim %= max(index.dim(), 1)
    is_expanded = not any(index.stride()[:dim] + index.stride()[dim + 1 :])
    return math.prod(index.shape[dim + 1 :]) if is_expanded else 1


def scatter_reduce(
    total: Tensor, dim: int, index: Tensor, terms: Tensor, reduce: str, include_self: bool = True
) -> None:
    if not include_self:
        total.scatter_(dim, index, 0)
    scatter_add(total, dim, index, terms)
    if reduce == "mean":  # The count is a 16-bit sum too.
        counts = torch.full_like(total, include_self)
        scatter_add(counts, dim, index, torch.ones_like(terms))
        total /= counts.clamp_(min=1)


def _replayed(
    add: Callable[..., None],
    native: Kernel,
    start: Tensor,
    dim: int,
    index: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    is_sum = add is not scatter_reduce or args[1] in ("sum", "mean")
    if start.dtype not in SIXTEEN_BITS or not is_sum or not index.numel():
        return native(start, dim, index, *args, **kwargs)
    total = start.clone()
    result = native(start, dim, index, *args, **kwargs)  # It checks the arguments.
    kwargs.pop("out", None)
    add(total, dim, index, *args, **kwargs)
    return result.copy_(total)


def _index_put(
    native: Kernel, total: Tensor, indices: Any, terms: Tensor, accumulate: bool = False, *args: Any
) -> Tensor:
    """Accumulate short 16-bit rows in fp32, as CUDA does.

    With longer rows CUDA rounds after each term, as the CPU always does.
    """
    is_16_bit_sum = accumulate and total.dtype in SIXTEEN_BITS and terms.dtype == total.dtype
    if is_16_bit_sum and _row_length(total, indices) <= _WARP:
        return total.copy_(native(total.float(), indices, terms.float(), accumulate, *args))
    return native(total, indices, terms, accumulate, *args)


def _row_length(total: Tensor, indices: Sequence[Tensor | None]) -> int:
    """The elements behind the indexed dimensions, which move to the front if they lie apart."""
    is_indexed: list[bool] = []
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            is_indexed += [True] * index.dim()
        else:
            is_indexed.append(index is not None)
    dims = [dim for dim, indexed in enumerate(is_indexed) if indexed]
    first = dims[0] if dims and dims[-1] - dims[0] < len(dims) else 0
    return math.prod(
        size for dim, size in enumerate(total.shape) if dim >= first and dim not in dims
    )


def _resizing_gradient(
    taps_of: Callable[..., Taps],
    native: Kernel,
    gradient: Tensor,
    sizes: list[int],
    shape: list[int],
    align_corners: bool,
    *scales: float | None,
) -> Tensor:
    """Compute the gradient of resizing, rounding after each term.

    Each pixel of the result adds its share to each pixel that it was mixed from.
    """
    result = native(gradient, sizes, shape, align_corners, *scales)
    if gradient.dtype not in SIXTEEN_BITS or not gradient.numel():
        return result
    taps = [
        taps_of(before, after, align_corners, scale)
        for before, after, scale in itertools.zip_longest(shape[2:], sizes, scales)
    ]
    total = gradient.new_zeros(shape).flatten(2)
    for choice in itertools.product(*taps):
        pixels, shares = torch.zeros((), dtype=torch.long), torch.ones(())
        for size, (sources, weights) in zip(shape[2:], choice, strict=True):
            pixels, shares = pixels[..., None] * size + sources, shares[..., None] * weights
        terms = (gradient * shares).to(gradient.dtype).flatten(2)
        _add_terms(total, 2, pixels.flatten().expand_as(terms), terms)
    return result.copy_(total.view(shape))


def _taps(
    is_cubic: bool, before: int, after: int, align_corners: bool, scale: float | None
) -> Taps:
    if align_corners:
        step, centre = (before - 1) / max(after - 1, 1), 0.0
    else:
        step, centre = 1 / scale if scale and before != after else before / after, 0.5
    places = (torch.arange(after, dtype=torch.float32) + centre) * step - centre
    sources = [places.floor() + offset for offset in ((-1, 0, 1, 2) if is_cubic else (0, 1))]
    weight_at = _cubic_weight if is_cubic else lambda distance: 1 - distance
    return [
        (each.long().clamp(0, before - 1), weight_at((places - each).abs())) for each in sources
    ]


def _cubic_weight(distance: Tensor) -> Tensor:
    """Keys' cubic convolution kernel, with torch's a = -0.75."""
    near = (1.25 * distance - 2.25) * distance**2 + 1
    return torch.where(distance <= 1, near, -0.75 * (distance - 1) * (distance - 2) ** 2)


def _antialiased_taps(
    resize: Kernel, before: int, after: int, align_corners: bool, scale: float | None
) -> Taps:
    """Find the taps by resizing each source pixel alone."""
    pixels = torch.eye(before, dtype=torch.float32)[None, :, None]
    weights = resize(pixels, [1, after], align_corners, None, scale)[0, :, 0]
    sources = weights.abs().topk(int(weights.count_nonzero(0).max()), dim=0).indices
    return list(zip(sources, weights.gather(0, sources), strict=True))


def _pooling_gradient(native: Kernel, gradient: Tensor, x: Tensor, *args: Any) -> Tensor:
    """Compute the gradient of 3-D average pooling, where each window adds its share to its pixels.

    With a stride of 1 and no padding, CUDA has a kernel that adds up in fp32 instead.
    """
    result = native(gradient, x, *args)
    window, stride, padding = ((each * 3)[:3] for each in (args[0], args[1] or args[0], args[2]))
    if x.dtype not in SIXTEEN_BITS or (max(stride), max(padding)) == (1, 0):
        return result
    ones = torch.ones(1, *x.shape[-3:], dtype=torch.float32)
    divisors = aten.avg_pool3d(ones, *args[:5], 1) / aten.avg_pool3d(ones, *args)
    terms = (gradient / divisors.round()).to(x.dtype)
    spans = [count * step for count, step in zip(gradient.shape[-3:], stride, strict=True)]
    total = x.new_zeros(*x.shape[:-3], *map(sum, zip(spans, window, strict=True)))
    for corner in itertools.product(*map(range, window)):
        ends = map(sum, zip(corner, spans, strict=True))
        frames, rows, columns = map(slice, corner, ends, stride)
        total[..., frames, rows, columns] += terms
    for dim in (-3, -2, -1):
        total = total.narrow(dim, padding[dim], x.size(dim))
    return result.copy_(total)


_linear, _cubic, _antialiased_linear, _antialiased_cubic = (
    partial(_resizing_gradient, taps_of)
    for taps_of in (
        partial(_taps, False),
        partial(_taps, True),
        partial(_antialiased_taps, antialiased_bilinear),
        partial(_antialiased_taps, antialiased_bicubic),
    )
)
# The gradient of index_select is an index_add, that of gather a scatter_add, and that of indexing
# an index_put.
RULES: dict[str, Kernel] = {
    forms("index_add"): partial(_replayed, index_add),  # Indexing.cu
    forms("scatter_add"): partial(_replayed, scatter_add),  # ScatterGatherKernel.cu
    forms("scatter_reduce.two"): partial(_replayed, scatter_reduce),  # ScatterGatherKernel.cu
    "_index_put_impl_": _index_put,  # Indexing.cu
    "upsample_linear1d_backward": _linear,  # UpSampleLinear1d.cu
    "upsample_bilinear2d_backward": _linear,  # UpSampleBilinear2d.cu
    "upsample_trilinear3d_backward": _linear,  # UpSampleTrilinear3d.cu
    "upsample_bicubic2d_backward": _cubic,  # UpSampleBicubic2d.cu
    "_upsample_bilinear2d_aa_backward": _antialiased_linear,  # UpSampleBilinear2d.cu
    "_upsample_bicubic2d_aa_backward": _antialiased_cubic,  # UpSampleBilinear2d.cu
    "avg_pool3d_backward": _pooling_gradient,  # AveragePool3d.cu
}
