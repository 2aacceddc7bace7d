"""Update 16-bit weights with no lasting fp32 copy of anything.

for piece in pieces:                 # a few small tensors, or some rows of a large one
    widen its weights, gradients and optimizer state to fp32
    optim.step()                     # it passes over the other weights, which have no gradient
    round the weights and the state back, and drop the gradients
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer
from typing_extensions import override

from ampcourse._torch_internals import HOOKS_BEFORE_STEP, has_global_step_hooks
from ampcourse.precision.gradients import clip
from ampcourse.precision.lent_state import LentState, is_narrowable
from ampcourse.precision.optimizer import scaler_for
from ampcourse.precision.optimizer_traits import (
    groups_to_fuse,
    treats_elements_alone,
    treats_tensors_alone,
    users_hooks,
)
from ampcourse.precision.pieces import Piece, Scratch, Wide, pieces_of, sharded_like
from ampcourse.precision.policy import parse_dtype, parse_loss_scale
from ampcourse.precision.sealed_gradients import seal, unseal
from ampcourse.precision.stochastic_rounding import Dice
from ampcourse.precision.wide_updates import Copies, WideUpdates, wide_type

Gradients = dict[torch.Tensor, torch.Tensor]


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
        scale = self._scaled_by.factor() if self._scaled_by else None
        self._clear_gradients()
        self._steps += 1
        dice = Dice(self._seed, self._steps)
        state = LentState(self.optim, list(gradients), self._narrows_state, dice)
        # A global hook, such as the doctor's, expects one call with all the weights in place.
        at_once = not (self._in_pieces and gradients) or has_global_step_hooks()
        pieces = self._pieces(gradients, at_once)
        shared = Scratch()
        for together in [pieces] if at_once else ([piece] for piece in pieces):
            with ExitStack() as opened:
                copies: Copies = {}
                for piece in together:
                    scratch = Scratch() if at_once else shared
                    copies |= opened.enter_context(
                        self._open(piece, scratch, gradients, scale, state, dice)
                    )
                self._step_copies(copies)

    def _pieces(self, gradients: Gradients, at_once: bool) -> list[Piece]:
        # In fp32 a value and its gradient take 8 bytes, and so do Adam's two moments. An optimizer
        # that is not fused, or the rounding to fp16, needs 8 more.
        first = next(iter(gradients), torch.empty(0))
        is_fused = any(group.get("fused") for group in self.optim.param_groups)
        is_fused |= bool(groups_to_fuse(self.optim, wide_type(first), first.device))
        size = 8 + 8 * self._narrows_state + 8 * (not is_fused or first.dtype == torch.float16)
        can_slice = treats_elements_alone(self.optim) and not at_once
        sliced = {weight for weight in gradients if can_slice and not gradients[weight].is_sparse}
        return list(pieces_of(list(gradients), size, sliced))

    @contextmanager
    def _open(
        self,
        piece: Piece,
        scratch: Scratch,
        gradients: Gradients,
        scale: torch.Tensor | None,
        state: LentState,
        dice: Dice,
    ) -> Iterator[Copies]:
        """Yield the piece's fp32 copies with their gradients, and round the result back."""
        values, spare, *for_the_state = scratch.divided(piece, 2 + len(state.narrow_keys))
        with self._widened(piece, values, spare, dice), state.lent(piece, for_the_state, spare):
            wide_gradients = _widened_gradients(piece, gradients, spare, scale)
            copies: Copies = {}
            for part, value, gradient in zip(
                piece.parts, values.parts, wide_gradients, strict=True
            ):
                copy = copies[part.weight] = torch.nn.Parameter(sharded_like(part.weight, value))
                copy.grad = sharded_like(part.weight, gradient)
                if part.is_last:
                    del gradients[part.weight]
            yield copies

    def _step_copies(self, copies: Copies) -> None:
        """Step the fp32 copies, with the fused kernel if there is one.

        Adam's fused kernel takes one pass over the memory, where its default takes eight.
        """
        first = next(iter(copies.values()), torch.empty(0))
        is_uniform = all(
            (c.dtype, c.device) == (first.dtype, first.device) for c in copies.values()
        )
        fused = groups_to_fuse(self.optim, first.dtype, first.device) if is_uniform else []
        for group in fused:
            group["fused"] = True
        try:
            with self._in_place_of_the_weights(copies):
                for copy in copies.values() if fused else ():
                    if state := self.optim.state.get(copy):  # That kernel counts on the device.
                        state["step"] = state["step"].to(copy.device)
                self.optim.step()
        finally:
            for group in fused:
                group["fused"] = None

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
