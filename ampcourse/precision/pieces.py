"""Divide a step into pieces, so that only one of them has to be in fp32 at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ampcourse._torch_internals import copy_each, local_shard
from ampcourse.precision.wide_updates import wide_type

# The first piece may take this much memory, for each weight of the whole model.
_SPARE_BYTES = 0.4
# Shorter slices of a tensor would cost time and save only a few megabytes.
_SHORTEST_SLICE = 2**18
# Larger pieces would save a GPU few calls, and on a CPU each would need fresh pages of memory.
LARGEST_PIECE = 5_000_000


class Part(NamedTuple):
    """Some rows of a weight, or with `rows=None` all of it."""

    weight: torch.Tensor
    rows: slice | None = None

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return this rank's values in the same rows of a tensor that has the weight's shape."""
        return local_shard(tensor) if self.rows is None else tensor[self.rows]

    @property
    def shape(self) -> tuple[int, ...]:
        if self.rows is None:
            return local_shard(self.weight).shape
        return (self.rows.stop - self.rows.start, *self.weight.shape[1:])

    @property
    def is_last(self) -> bool:
        return self.rows is None or self.rows.stop == len(self.weight)


@dataclass
class Piece:
    """Parts of one type on one device. `start` counts the values in the pieces before it."""

    start: int
    parts: list[Part] = field(default_factory=list)

    def of(self, tensors: Any) -> list[torch.Tensor]:
        """Return this piece's parts of tensors that are given by weight, such as the gradients."""
        return [part.of(tensors[part.weight]) for part in self.parts]

    @property
    def weights(self) -> list[torch.Tensor]:
        return [part.of(part.weight) for part in self.parts]


def pieces_of(
    weights: Sequence[torch.Tensor], bytes_a_value: int, can_slice: set[torch.Tensor]
) -> Iterator[Piece]:
    """Cut the weights into pieces that are small enough to update in fp32.

    Each piece frees its gradients, so the next one may be larger by as many bytes.
    """
    spare_bytes = _SPARE_BYTES * sum(weight.numel() for weight in weights)
    piece, done, room = Piece(0), 0, 0
    # The largest come last, when there is most room. An embedding can be half of a model.
    for weight in sorted(weights, key=lambda w: (str(w.device), str(w.dtype), w.numel())):
        size = min(int(spare_bytes / bytes_a_value), LARGEST_PIECE)
        for part in _slices_of(weight, size) if weight in can_slice else [Part(weight)]:
            count = weight.numel() if part.rows is None else torch.Size(part.shape).numel()
            if piece.parts and (count > room or not _go_together(piece.parts[-1], part)):
                yield piece
                piece = Piece(done)
            room = (room if piece.parts else size) - count
            piece.parts.append(part)
            done += count
        spare_bytes += 2 * weight.numel()
    if piece.parts:
        yield piece


def _slices_of(weight: torch.Tensor, size: int) -> list[Part]:
    size = max(size, _SHORTEST_SLICE)
    if weight.numel() <= size or local_shard(weight) is not weight:
        return [Part(weight)]
    rows, end = max(1, size * len(weight) // weight.numel()), len(weight)
    return [Part(weight, slice(first, min(first + rows, end))) for first in range(0, end, rows)]


def _go_together(first: Part, second: Part) -> bool:
    a, b = first.weight, second.weight
    # A shard's size differs among the ranks, so what follows it would get other random numbers.
    return a is not b and a.dtype == b.dtype and a.device == b.device and local_shard(a) is a


class Wide:
    """fp32 memory for a piece: `flat` is all of it, and `parts` has a view for each part.

    So arithmetic on the whole piece is one call, however many tensors it has.
    """

    def __init__(self, flat: torch.Tensor, shapes: list[torch.Size]) -> None:
        self.flat, sizes = flat, [shape.numel() for shape in shapes]
        views = zip(self.flat.split(sizes), shapes, strict=True)
        self.parts = [view if len(shape) == 1 else view.view(shape) for view, shape in views]

    def load(self, sources: list[torch.Tensor], only: list[int] | None = None) -> torch.Tensor:
        """Widen the sources into all parts, or into those with these numbers. Returns `flat`."""
        copy_each(self._chosen(only), sources)
        return self.flat

    def store(self, targets: list[torch.Tensor], only: list[int] | None = None) -> None:
        """Round the values to the nearest that the targets can hold."""
        copy_each(targets, self._chosen(only))

    def _chosen(self, only: list[int] | None) -> list[torch.Tensor]:
        return self.parts if only is None else [self.parts[index] for index in only]


class Scratch:
    """fp32 memory that one piece after another uses. On a CPU, fresh memory is slow to touch."""

    def __init__(self) -> None:
        self._memory: torch.Tensor | None = None

    def divided(self, piece: Piece, count: int) -> list[Wide]:
        """Return `count` times the memory for this piece, which last until the next call."""
        shapes = [torch.Size(part.shape) for part in piece.parts]
        size, weight = sum(shape.numel() for shape in shapes), local_shard(piece.parts[0].weight)
        kind = wide_type(weight), weight.device
        memory, self._memory = self._memory, None
        if memory is None or len(memory) < count * size or (memory.dtype, memory.device) != kind:
            del memory  # So that the old and the new are never there together
            memory = weight.new_empty(count * size, dtype=kind[0])
        self._memory = memory
        return [Wide(flat, shapes) for flat in memory[: count * size].view(count, size)]


def sharded_like(weight: Any, values: torch.Tensor) -> torch.Tensor:
    """Return `values` as the shard of a DTensor like `weight`, or unchanged for a plain weight."""
    if local_shard(weight) is weight:
        return values
    mesh, placements, strides = weight.device_mesh, weight.placements, weight.stride()
    return type(weight).from_local(values, mesh, placements, shape=weight.shape, stride=strides)
