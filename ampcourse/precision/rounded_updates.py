"""Update 16-bit weights with no lasting fp32 copy of anything.

for piece in pieces:                 # a few small tensors, or some rows of a large one
    widen its weights, gradients and optimizer state to fp32
    let the optimizer update them    # optimizer_step.py, or for Adam direct_adam.py
    round the weights and the state back, and drop the gradients
"""

from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from typing_extensions import override

from ampcourse._torch_internals import HOOKS_BEFORE_STEP, has_global_step_hooks
from ampcourse.precision.direct_adam import DirectAdam
from ampcourse.precision.gradients import clip
from ampcourse.precision.lent_state import LentState, is_narrowable
from ampcourse.precision.optimizer import scaler_for
from ampcourse.precision.optimizer_step import OptimizerStep
from ampcourse.precision.optimizer_traits import (
    groups_to_fuse,
    require_fitting_moments,
    treats_elements_alone,
    treats_tensors_alone,
    users_hooks,
)
from ampcourse.precision.pieces import OpenPiece, Piece, Scratch, Wide, pieces_of
from ampcourse.precision.policy import parse_dtype, parse_loss_scale
from ampcourse.precision.sealed_gradients import seal, unseal
from ampcourse.precision.stochastic_rounding import Dice
from ampcourse.precision.wide_updates import WideUpdates

Gradients = dict[torch.Tensor, torch.Tensor]
Opener = Callable[[Piece, Scratch, int], AbstractContextManager[OpenPiece]]


class RoundedUpdates(WideUpdates):
    """Steps a few weights at a time in fp32. A subclass says how they are rounded back."""

    def __init__(
        self,
        optimizer: Optimizer,
        loss_scale: float | str | None,
        seed: int,
        state_dtype: torch.dtype | str | None,
        in_pieces: bool | None,
    ) -> None:
        if not isinstance(in_pieces, bool | None):
            raise TypeError(f"in_pieces is {in_pieces!r}. Use True, False or None.")
        self._in_pieces = treats_tensors_alone(optimizer) if in_pieces is None else in_pieces
        self._narrows_state = _parse_state_dtype(state_dtype) == torch.bfloat16
        self._seed, self._steps, self._is_sealed = seed, 0, False
        super().__init__(optimizer, scaler_for(optimizer, parse_loss_scale(loss_scale)))

    def _widened(
        self, piece: Piece, values: Wide, spare: Wide, dice: Dice
    ) -> AbstractContextManager[None]:
        """Fill `values` for the optimizer, and afterwards bring its result into the weights."""
        raise NotImplementedError

    # Scaled fp16 gradients stay so until their turn comes, since widening all would cost memory.

    def _can_stay_scaled(self) -> bool:
        scaled = self.scaled_gradients(self.scaler)
        return any(gradient.dtype == torch.float16 for gradient in scaled) and all(
            type(gradient) is torch.Tensor
            and gradient.dtype != torch.bfloat16
            and not gradient.is_sparse
            for gradient in scaled
        )

    @override
    def after_backward(self) -> None:
        """Finish a backward pass. Where they can, 16-bit gradients stay scaled until the step.

        :meta private:
        """
        if not self._can_stay_scaled():
            self.unscale()
        elif self.scaler.static_scale != 1:
            seal(self.model_weights())
            self._is_sealed = True

    @override
    def _gradients(self) -> Gradients:
        if self._is_sealed:
            self._is_sealed = False
            unseal(self.model_weights())
        return super()._gradients()

    @override
    def clip_grad_norm(self, model: torch.nn.Module, max_norm: float) -> torch.Tensor | None:
        if max_norm <= 0 or not self._can_stay_scaled():
            return super().clip_grad_norm(model, max_norm)
        own = set(self.model_weights())
        norm = clip((w for w in model.parameters() if w in own), max_norm, self.scaler.factor())
        self.after_backward()
        return norm

    @override
    def zero_grad(self, set_to_none: bool = True) -> None:
        self._gradients()  # The optimizer may clear them in a way that the seal does not allow.
        super().zero_grad(set_to_none)

    @override
    def _prepare_gradients(self) -> None:
        if users_hooks(self.optim, HOOKS_BEFORE_STEP) or not self._can_stay_scaled():
            self.unscale()

    @override
    def _clear_gradients(self) -> None:
        super()._clear_gradients()
        self._scaled_by = None

    # The update

    @override
    def _update_weights(self) -> None:
        gradients = self._gradients()
        require_fitting_moments(self.optim, gradients)
        scale = self._scaled_by.factor() if self._scaled_by else None
        self._clear_gradients()
        self._steps += 1
        dice = Dice(self._seed, self._steps)
        opened = partial(self._opened, gradients=gradients, scale=scale, dice=dice)
        # A global hook, such as the doctor's, expects one call with all the weights in place.
        if self._in_pieces and gradients and not has_global_step_hooks():
            self._step_in_pieces(gradients, opened, dice)
        else:
            self._step_at_once(list(gradients), opened, dice)

    def _step_in_pieces(self, gradients: Gradients, opened: Opener, dice: Dice) -> None:
        dense = {weight for weight, gradient in gradients.items() if not gradient.is_sparse}
        adam = DirectAdam(self.optim, dense, self._narrows_state, dice)
        general = self._general_step([w for w in gradients if w not in adam.group_of], dice)
        sliced = dense if treats_elements_alone(self.optim) else ()
        scratch = Scratch()
        for piece in self._pieces(list(gradients), sliced, adam.group_of):
            way = adam if piece.parts[0].weight in adam.group_of else general
            with opened(piece, scratch, len(way.narrow_keys)) as wide:
                way.step(wide)
            del wide  # Or its memory would stay while the next piece gets a larger one.

    def _step_at_once(self, weights: list[torch.Tensor], opened: Opener, dice: Dice) -> None:
        general = self._general_step(weights, dice)
        with ExitStack() as stack:
            each = [opened(p, Scratch(), len(general.narrow_keys)) for p in self._pieces(weights)]
            general.step(*map(stack.enter_context, each))

    def _general_step(self, weights: list[torch.Tensor], dice: Dice) -> OptimizerStep:
        state = LentState(self.optim, weights, self._narrows_state, dice)
        return OptimizerStep(self.optim, state, self._in_place_of_the_weights)

    def _pieces(
        self,
        weights: list[torch.Tensor],
        sliced: Container[torch.Tensor] = (),
        direct: Container[torch.Tensor] = (),
    ) -> list[Piece]:
        if not weights:
            return []
        first, groups = weights[0], self.optim.param_groups
        fused = groups_to_fuse(self.optim, [first]) or [g for g in groups if g.get("fused")]
        # In fp32 a value and its gradient take 8 bytes, and so do Adam's two moments. An optimizer
        # that is not fused, or the rounding to fp16, needs 8 more.
        size = 8 + 8 * self._narrows_state + 8 * (not fused or first.dtype == torch.float16)
        # Torch's own optimizers save calls in the same cases.
        in_few_calls = not first.is_cpu or any(group.get("foreach") for group in groups)
        return list(
            pieces_of(weights, size, in_few_calls=in_few_calls, can_slice=sliced, set_apart=direct)
        )

    @contextmanager
    def _opened(
        self,
        piece: Piece,
        scratch: Scratch,
        state_entries: int,
        gradients: Gradients,
        scale: torch.Tensor | None,
        dice: Dice,
    ) -> Iterator[OpenPiece]:
        """Yield the piece in fp32, and round the result back. Its gradients are used up."""
        rows = scratch.rows(piece, 2 + state_entries)
        values, spare = Wide(rows[0], piece.weights), Wide(rows[1], piece.weights)
        with self._widened(piece, values, spare, dice):
            wide_gradients = _widened_gradients(piece, gradients, spare, scale)
            for part in piece.parts:
                if part.is_last:
                    del gradients[part.weight]
            yield OpenPiece(piece, values, wide_gradients, spare, rows[2:])

    # Saving

    @override
    def state_dict(self) -> dict[str, Any]:
        random_state = {"seed": self._seed, "roundings": self._steps}
        return super().state_dict() | {"stochastic_rounding": random_state}

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if saved := state_dict.get("stochastic_rounding"):
            self._seed, self._steps = saved["seed"], saved["roundings"]

    @override
    def _load_inner(self, state_dict: dict[str, Any]) -> None:
        """Load the inner optimizer's state without widening all of it, which may not fit."""
        numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
        rest, narrow = dict(state_dict["state"]), []
        for number, weight in zip(numbers, self.model_weights(), strict=False):  # Torch checks it.
            if self._narrows_state and (saved := rest.get(number)):
                keys = [key for key in saved if is_narrowable(key, saved[key], weight.shape)]
                narrow += [(weight, key, saved[key]) for key in keys]
                rest[number] = {key: saved[key] for key in saved if key not in keys}
        super()._load_inner(state_dict | {"state": rest})
        for weight, key, value in narrow:
            self.optim.state[weight][key] = value.to(weight.device, torch.bfloat16)


def _widened_gradients(
    piece: Piece, gradients: Gradients, memory: Wide, scale: torch.Tensor | None
) -> list[torch.Tensor]:
    given = piece.of(gradients)
    if any(gradient.is_sparse for gradient in given):  # These have been unscaled.
        return [gradient.to(memory.flat.dtype) for gradient in given]
    memory.load(given)
    if scale is not None:
        memory.flat.div_(scale.to(memory.flat.device))
    return memory.parts


def _parse_state_dtype(value: Any) -> torch.dtype:
    allowed = "Use bfloat16 or float32."
    try:
        dtype = parse_dtype("fp32" if value is None else value, allow_fp32=True)
    except ValueError:
        raise ValueError(f"state_dtype is {value!r}. {allowed}") from None
    if dtype == torch.float16:
        raise ValueError(
            f"state_dtype is {value!r}, in which the square of a gradient below 1e-4 is zero. "
            f"{allowed} Both go with float16 weights."
        )
    return dtype
