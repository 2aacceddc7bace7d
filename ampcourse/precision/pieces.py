"""Divide a step into pieces, so that only one of them has to be in fp32 at a time."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ampcourse._torch_internals import add_to_each, copy_each, local_shard, subtract_each
from ampcourse.precision.wide_updates import wide_type

# The first piece may take this much memory, for each weight of the whole model.
_SPARE_BYTES = 0.45
# Shorter slices of a tensor would cost time and save only a few megabytes.
_SHORTEST_SLICE = 2**18
# Larger pieces would save a GPU few calls.
LARGEST_PIECE = 5_000_000
# Calls cost a CPU little. It gains more from a piece that stays in its cache from pass to pass.
CACHED_PIECE = 2**20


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

    @cached_property
    def weights(self) -> list[torch.Tensor]:
        return [part.of(part.weight) for part in self.parts]


def pieces_of(
    weights: Iterable[torch.Tensor],
    bytes_a_value: int,
    *,
    in_few_calls: bool,
    can_slice: Container[torch.Tensor],
    set_apart: Container[torch.Tensor],
) -> Iterator[Piece]:
    """Cut the weights into pieces that are small enough to update in fp32.

    Each piece frees its gradients, so the next one may be larger by as many bytes. The weights
    that are `set_apart` share no piece with the others.
    """
    # The largest come last, when there is most room. An embedding can be half of a model.
    ordered = sorted(weights, key=lambda w: (str(w.device), str(w.dtype), w.numel()))
    spare_bytes = _SPARE_BYTES * sum(weight.numel() for weight in ordered)
    largest = LARGEST_PIECE if in_few_calls else CACHED_PIECE
    piece, done, room, last_kind = Piece(0), 0, 0, None
    for weight in ordered:
        size = min(int(spare_bytes / bytes_a_value), largest)
        kind = weight.device, weight.dtype, weight in set_apart
        for part in _slices_of(weight, size) if weight in can_slice else [Part(weight)]:
            count = weight.numel() if part.rows is None else torch.Size(part.shape).numel()
            if piece.parts and (count > room or kind != last_kind or _ends(piece, weight)):
                yield piece
                piece = Piece(done)
            room = (room if piece.parts else size) - count
            piece.parts.append(part)
            done, last_kind = done + count, kind
        spare_bytes += 2 * weight.numel()
    if piece.parts:
        yield piece


def _slices_of(weight: torch.Tensor, size: int) -> list[Part]:
    size = max(size, _SHORTEST_SLICE)
    if weight.numel() <= size or local_shard(weight) is not weight:
        return [Part(weight)]
    rows, end = max(1, size * len(weight) // weight.numel()), len(weight)
    return [Part(weight, slice(first, min(first + rows, end))) for first in range(0, end, rows)]


def _ends(piece: Piece, following: torch.Tensor) -> bool:
    """Whether the piece has to end before a part of the `following` weight."""
    last = piece.parts[-1].weight
    # A shard's size differs among the ranks, so what follows it would get other random numbers.
    return last is following or local_shard(last) is not last


class Wide:
    """fp32 memory for a piece: `flat` is all of it, and `parts` has a view for each part.

    So arithmetic on the whole piece is one call, however many tensors it has.
    """

    def __init__(self, flat: torch.Tensor, like: list[torch.Tensor]) -> None:
        self.flat, runs = flat, flat.split_with_sizes([tensor.numel() for tensor in like])
        self.parts = [run.view_as(tensor) for run, tensor in zip(runs, like, strict=True)]

    def load(self, sources: list[torch.Tensor], only: list[int] | None = None) -> "Wide":
        """Widen the sources into all parts, or into those with these numbers."""
        copy_each(self._chosen(only), sources)
        return self

    # These two go part by part as the copies do, so that a CPU's cores keep their share of each.

    def add_(self, other: "Wide") -> None:
        add_to_each(self.parts, other.parts)

    def sub_(self, other: "Wide") -> None:
        subtract_each(self.parts, other.parts)

    def store(self, targets: list[torch.Tensor], only: list[int] | None = None) -> None:
        """Round the values to the nearest that the targets can hold."""
        copy_each(targets, self._chosen(only))

    def _chosen(self, only: list[int] | None) -> list[torch.Tensor]:
        return self.parts if only is None else [self.parts[index] for index in only]


class OpenPiece(NamedTuple):
    """A piece in fp32, ready for its update."""

    piece: Piece
    values: Wide
    gradients: list[torch.Tensor]
    spare: Wide  # It holds the gradients, and is free when the optimizer has read them.
    for_state: torch.Tensor  # A row of memory for each entry of the optimizer's state in bf16


class Scratch:
    """fp32 memory that one piece after another uses. On a CPU, fresh memory is slow to touch."""

    def __init__(self) -> None:
        self._memory: torch.Tensor | None = None

    def rows(self, piece: Piece, count: int) -> torch.Tensor:
        """Return `count` rows of this piece's size, which last until the next call."""
        size, weight = sum(part.numel() for part in piece.weights), piece.weights[0]
        kind = wide_type(weight), weight.device
        memory, self._memory = self._memory, None
        if memory is None or memory.numel() < count * size or (memory.dtype, memory.device) != kind:
            del memory  # So that the old and the new are never there together
            memory = weight.new_empty(count * size, dtype=kind[0])
        self._memory = memory
        return memory[: count * size].view(count, size)


def sharded_like(weight: Any, values: torch.Tensor) -> torch.Tensor:
    """Return `values` as the shard of a DTensor like `weight`, or unchanged for a plain weight."""
    if local_shard(weight) is weight:
        return values
    mesh, placements, strides = weight.device_mesh, weight.placements, weight.stride()
    return type(weight).from_local(values, mesh, placements, shape=weight.shape, stride=strides)
