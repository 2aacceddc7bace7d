"""Update pieces with any optimizer: show it fp32 copies of the weights, and call its `step`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

import torch
from torch.optim import Optimizer

from ampcourse.precision.lent_state import LentState
from ampcourse.precision.optimizer_traits import groups_to_fuse
from ampcourse.precision.pieces import OpenPiece, sharded_like
from ampcourse.precision.wide_updates import Copies


class OptimizerStep:
    """One step of the weights in `state`. `swap_in` puts copies in their places for a while."""

    def __init__(
        self,
        optim: Optimizer,
        state: LentState,
        swap_in: Callable[[Copies], AbstractContextManager[None]],
    ) -> None:
        self._optim, self._state, self._swap_in = optim, state, swap_in
        self.narrow_keys = state.narrow_keys

    def step(self, *pieces: OpenPiece) -> None:
        """Update the pieces' fp32 values, and the state of their weights."""
        with ExitStack() as stack:
            copies: Copies = {}
            for opened in pieces:
                stack.enter_context(self._state.lent(opened))
                copies |= _copies_of(opened)
            stack.enter_context(self._swap_in(copies))
            self._step_fused_if_possible(list(copies.values()))

    def _step_fused_if_possible(self, copies: list[torch.Tensor]) -> None:
        """Adam's fused kernel takes one pass over the memory, where its default takes eight."""
        fused = groups_to_fuse(self._optim, copies)
        for copy in copies if fused else ():
            if state := self._optim.state.get(copy):  # That kernel counts on the device.
                state["step"] = state["step"].to(copy.device)
        for group in fused:
            group["fused"] = True
        try:
            self._optim.step()
        finally:
            for group in fused:
                group["fused"] = None


def _copies_of(opened: OpenPiece) -> Copies:
    copies: Copies = {}
    parts = zip(opened.piece.parts, opened.values.parts, opened.gradients, strict=True)
    for part, value, gradient in parts:
        copy = copies[part.weight] = torch.nn.Parameter(sharded_like(part.weight, value))
        copy.grad = sharded_like(part.weight, gradient)
    return copies
