"""Show an optimizer its state for one piece in fp32, and store what it makes of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from ampcourse._torch_internals import local_shard, shares_memory
from ampcourse.precision.pieces import OpenPiece, Part, Piece, Wide, sharded_like
from ampcourse.precision.stochastic_rounding import Dice
from ampcourse.precision.wide_updates import widen_replaced_state

State = dict[Any, Any]  # An optimizer's, for one weight


class LentState:
    """The state of `weights` during one step. With `narrows`, it is stored in bf16."""

    def __init__(
        self, optim: Optimizer, weights: list[torch.Tensor], narrows: bool, dice: Dice
    ) -> None:
        self._state, self._narrows, self._dice = optim.state, narrows, dice
        self.narrow_keys: set[Any] = set()  # Of the entries that have to be widened for the step
        for weight in weights:
            state = optim.state.get(weight, {})
            widen_replaced_state(optim, state, keep=self._narrowable(state, weight.shape))
            self.narrow_keys.update(self._narrowable(state, weight.shape))
            for key, value in state.items():
                if is_per_element(key, value, weight.shape):
                    state[key] = value.contiguous()  # As the copies are. A fused kernel needs that.
        # All slices of a weight start from this, whatever the earlier ones have counted or added.
        self._before = {weight: dict(optim.state.get(weight, {})) for weight in weights}

    @contextmanager
    def lent(self, opened: OpenPiece) -> Iterator[None]:
        """Give the optimizer the piece's state in fp32 for the length of the block."""
        piece, spare = opened.piece, opened.spare
        memory = [Wide(row, piece.weights) for row in opened.for_state]
        weights = [part.weight for part in piece.parts]
        stored = [self._state.get(weight, {}) for weight in weights]
        lent = [self._lend(part) for part in piece.parts]
        wide = dict(zip(self.narrow_keys, memory, strict=True))
        self._widen(piece, wide, lent)
        self._state.update({weight: dict(own) for weight, own in zip(weights, lent, strict=True)})
        try:
            yield
            stepped = [self._state[weight] for weight in weights]
            for before, after in zip(lent, stepped, strict=True):
                _copy_out_of(spare, before, after)
            for part, *states in zip(piece.parts, lent, stepped, stored, strict=True):
                self._keep(part, *states)
            for key, indices in self._narrow_entries(piece, stepped).items():
                self._narrow(piece, key, indices, wide.get(key, spare), lent, stepped, stored)
        finally:
            for weight, state in zip(weights, stored, strict=True):
                self._state[weight] = state
                if not state:
                    del self._state[weight]

    def _lend(self, part: Part) -> State:
        lent = dict(self._before[part.weight])
        for key, value in lent.items() if part.rows else ():
            if is_per_element(key, value, part.weight.shape):
                lent[key] = part.of(value)
            elif isinstance(value, torch.Tensor) and not part.is_last:
                lent[key] = value.clone()
        return lent

    def _narrowable(self, state: State, shape: tuple[int, ...]) -> list[Any]:
        """Return the keys of the entries that are kept in bf16 between steps."""
        return [key for key in state if self._narrows and is_narrowable(key, state[key], shape)]

    def _narrow_entries(self, piece: Piece, states: list[State]) -> dict[Any, list[int]]:
        """Return each such key, with the numbers of the parts that have it."""
        found: dict[Any, list[int]] = {}
        for index, state in enumerate(states):
            for key in self._narrowable(state, _shape_seen(piece.parts[index])):
                found.setdefault(key, []).append(index)
        return found

    def _widen(self, piece: Piece, wide: dict[Any, Wide], lent: list[State]) -> None:
        for key, indices in self._narrow_entries(piece, lent).items():
            wide[key].load([local_shard(lent[index][key]) for index in indices], indices)
            for index in indices:
                lent[index][key] = sharded_like(piece.parts[index].weight, wide[key].parts[index])

    def _keep(self, part: Part, lent: State, stepped: State, stored: State) -> None:
        """Store the entries that stay as wide as they are."""
        for key in stored.keys() - stepped.keys():
            del stored[key]
        narrow = self._narrowable(stepped, _shape_seen(part))
        for key, value in stepped.items():
            if key in narrow:
                continue
            if not (part.rows and is_per_element(key, value, part.shape)):
                stored[key] = value
            elif value is not lent.get(key):
                _place_for(part, stored, key, value.dtype).copy_(value)

    def _narrow(
        self,
        piece: Piece,
        key: Any,
        indices: list[int],
        memory: Wide,
        lent: list[State],
        stepped: list[State],
        stored: list[State],
    ) -> None:
        if any(stepped[index][key] is not lent[index].get(key) for index in indices):
            memory.load([local_shard(stepped[index][key]) for index in indices], indices)
        # To the nearest, Adam's second moment could not decay: 0.999 v rounds back to v.
        self._dice.round_(memory.flat, torch.bfloat16, piece.start)
        places = [_place_for(piece.parts[i], stored[i], key, torch.bfloat16) for i in indices]
        memory.store(places, indices)


def _copy_out_of(scratch: Wide, lent: State, stepped: State) -> None:
    """An optimizer may keep the gradient itself, but the wrapper is about to reuse its memory."""
    for key, value in stepped.items():
        is_new = isinstance(value, torch.Tensor) and value is not lent.get(key)
        if is_new and shares_memory(local_shard(value), scratch.flat):
            stepped[key] = value.clone()


def _shape_seen(part: Part) -> tuple[int, ...]:
    """The shape that the optimizer sees, which for a sharded weight is that of the whole."""
    return part.shape if part.rows else part.weight.shape


def _place_for(part: Part, stored: State, key: Any, dtype: torch.dtype) -> torch.Tensor:
    """Return the view that stores this part of a state entry, making the tensor if needed."""
    old = stored.get(key)
    if old is None or old.dtype != dtype:
        new = torch.empty_like(part.weight, dtype=dtype, memory_format=torch.contiguous_format)
        stored[key] = new
    return part.of(stored[key])


def is_per_element(key: Any, value: Any, shape: tuple[int, ...]) -> bool:
    """Whether a state entry has a value for each element of the weight, as Adam's moments do.

    A counter does not count, nor does state that the optimizer has quantised itself.
    """
    return (
        isinstance(value, torch.Tensor)
        and key != "step"
        and value.shape == shape != ()
        and not value.is_sparse
        and not hasattr(local_shard(value), "__tensor_flatten__")
    )


def is_narrowable(key: Any, value: Any, shape: tuple[int, ...]) -> bool:
    return is_per_element(key, value, shape) and value.dtype in (torch.float32, torch.bfloat16)
