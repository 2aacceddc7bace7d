"""The few numbers by which a tensor is judged."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch

from ampcourse.tracing.tensors import is_narrow, widened

_PIECE = 2**19


def is_finite(tensor: torch.Tensor) -> bool:
    """Whether a tensor has no inf and no NaN.

    A finite sum proves it in one pass. An infinite one may only have overflowed itself.
    """
    tensor = _summable(tensor)
    if math.isfinite(tensor.sum().item()):
        return True
    return all(math.isfinite(end.item()) for end in torch.aminmax(tensor))


def total(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return a number that is finite only if all tensors are, without waiting for the device."""
    # A sum in fp16 could overflow, and one in fp32 would first copy the tensor.
    ends = [end for t in tensors if t.dtype == torch.float16 for end in torch.aminmax(t)]
    return gathered(
        [*ends, *(_summable(t).sum() for t in tensors if t.dtype != torch.float16)]
    ).sum()


def total_of_squares(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return a number that is finite only if the tensors are, and their squares fit into fp32."""
    wide = [t for t in tensors if _has_fp32s_range(t)]
    rest = [t for t in tensors if not _has_fp32s_range(t)]
    return total([torch.nn.utils.get_total_norm(wide), *rest])


def _has_fp32s_range(tensor: torch.Tensor) -> bool:
    return tensor.dtype in (torch.bfloat16, torch.float32, torch.float64)


def gathered(numbers: Sequence[torch.Tensor]) -> torch.Tensor:
    """Stack single numbers into one fp32 vector, on the device of the first."""
    device = numbers[0].device if numbers else None
    moved = [each if each.device == device else each.to(device) for each in numbers]
    return torch.stack(moved or [torch.zeros(())]).float()


def are_surely_finite(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether all values are finite, with one wait for the device. Huge ones may give False too."""
    return not tensors or math.isfinite(total(tensors).item())


def _summable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype.itemsize == 1 else tensor


def has_only_minus_inf(tensor: torch.Tensor) -> bool:
    """Whether all in it that is not finite is -inf, as in an attention mask."""
    return widened(tensor).max().item() < math.inf


def largest(tensor: torch.Tensor) -> float:
    """The largest finite magnitude."""
    return widened(tensor).nan_to_num(0, 0, 0).abs().max().item()


def norm(tensor: torch.Tensor) -> float:
    found = torch.linalg.vector_norm(widened(tensor)).item()
    if 1e-15 < found < math.inf:
        return found
    # The squares may have left fp32's range. Not every device has float64.
    return torch.linalg.vector_norm(tensor.cpu().double()).item()


def total_norm(tensors: Sequence[torch.Tensor]) -> float:
    return math.hypot(*map(norm, tensors))


def rms(tensor: torch.Tensor) -> float:
    return norm(tensor) / math.sqrt(tensor.numel())


class Damage(NamedTuple):
    """The root mean squares of a tensor's error, and of its right values."""

    absolute: float
    size: float
    is_whole: bool = True  # No element had to be left out.

    @property
    def error(self) -> float:
        return self.absolute / self.size if self.size else 0.0


def damage(real: torch.Tensor, right: torch.Tensor) -> Damage:
    """Measure a tensor's error. Elements that are not finite on either side are left out."""
    # In pieces, since the whole difference would be one more large tensor, and a slow one to make.
    pieces = min(len(real), real.numel() // _PIECE) if real.dim() else 0
    pairs = zip(*(t.chunk(pieces) if pieces > 1 else [t] for t in (real, right)), strict=True)
    errors, sizes = zip(*((norm(_minus(a, b)), norm(b)) for a, b in pairs), strict=True)
    if math.isfinite(error := math.hypot(*errors)):
        return Damage(error / math.sqrt(real.numel()), math.hypot(*sizes) / math.sqrt(real.numel()))
    difference = _minus(real, right)
    usable = difference.isfinite()
    return Damage(rms(difference.where(usable, 0)), rms(right.where(usable, 0)), False)


def _minus(real: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return real.float().sub_(right) if is_narrow(real) else real - right


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def smallest(dtype: torch.dtype) -> float:
    """The smallest subnormal. Half of it, or less, rounds to zero."""
    return torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps


def gap(value: float, dtype: torch.dtype) -> float:
    """The distance between the neighbours that `dtype` has near `value`."""
    normal = max(abs(value), torch.finfo(dtype).smallest_normal)
    return 2.0 ** (math.frexp(normal)[1] - 1) * torch.finfo(dtype).eps


class Share(NamedTuple):
    part: int
    whole: int


def share(chosen: torch.Tensor) -> Share:
    return Share(int(chosen.sum()), chosen.numel())


def count_nonzero(tensor: torch.Tensor) -> int:
    if tensor.dtype.itemsize == 2:  # A CPU compares integers several times faster.
        return int(tensor.abs().view(torch.int16).count_nonzero())
    return int(widened(tensor).count_nonzero())


def nonfinite_share(tensor: torch.Tensor) -> Share:
    return share(~widened(tensor).isfinite())


class Span(NamedTuple):
    """The magnitudes in a tensor. One in a hundred of those that are not zero is below `low`."""

    low: float
    median: float
    high: float


class Sketch:
    """Enough of a tensor to work out its span later, which most sketches never need."""

    def __init__(self, tensor: torch.Tensor) -> None:
        flat = _summable(tensor).reshape(-1)
        self._sample = flat[:: flat.numel() // 1024 | 1].abs()
        ends = [abs(end.item()) for end in torch.aminmax(flat)]
        self._high = max(ends) if all(map(math.isfinite, ends)) else largest(flat)

    @cached_property
    def span(self) -> Span | None:
        sizes = sorted(size for size in self._sample.tolist() if 0 < size < math.inf)
        return Span(sizes[len(sizes) // 100], sizes[len(sizes) // 2], self._high) if sizes else None


def span(tensor: torch.Tensor) -> Span | None:
    return Sketch(tensor).span
