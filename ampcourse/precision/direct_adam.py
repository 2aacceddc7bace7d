"""A short cut for Adam and AdamW: hand each piece straight to torch's fused kernel.

`optim.step()` ends in the same kernel, so the result is the same. But on the way it looks at every
weight and builds its lists anew, which for a small piece takes longer than the arithmetic.
"""

from collections.abc import Container
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from ampcourse._torch_internals import add_to_each, fused_adam, local_shard
from ampcourse.precision.optimizer_traits import can_fuse, has_fused_kernel
from ampcourse.precision.pieces import OpenPiece, Wide
from ampcourse.precision.stochastic_rounding import Dice

_MOMENTS = ("exp_avg", "exp_avg_sq")


class DirectAdam:
    """One step of those `weights` that can take the short cut, which are the keys of `group_of`.

    The others, such as a weight whose state has another layout, are left to `OptimizerStep`.
    """

    def __init__(
        self, optim: Optimizer, weights: Container[torch.Tensor], narrows: bool, dice: Dice
    ) -> None:
        self._optim, self._dice = optim, dice
        self.narrow_keys = _MOMENTS if narrows else ()
        stored_type = torch.bfloat16 if narrows else torch.float32
        self.group_of: dict[torch.Tensor, int] = {}
        for number, group in enumerate(optim.param_groups):
            for weight in group["params"] if _has_plain_settings(optim, group) else ():
                if weight in weights and _suits_the_kernel(weight):
                    if not optim.state[weight]:
                        optim.state[weight] = _first_state(weight, stored_type)
                    if _is_ready(weight, optim.state[weight], stored_type):
                        self.group_of[weight] = number
        if self.group_of:  # Here and not in `step`, since a large weight is in several pieces.
            add_to_each([optim.state[weight]["step"] for weight in self.group_of], 1)

    def step(self, opened: OpenPiece) -> None:
        """Update the piece's fp32 values, and the moments of its weights."""
        piece = opened.piece
        states = [self._optim.state[part.weight] for part in piece.parts]
        pairs = list(zip(piece.parts, states, strict=True))
        stored = [part.of(state[key]) for key in _MOMENTS for part, state in pairs]
        if self.narrow_keys:
            wide = Wide(opened.for_state.view(-1), piece.weights * len(_MOMENTS))
            wide.load(stored)
            self._run_kernel(opened, wide.parts, states)
            self._dice.round_(opened.for_state, torch.bfloat16, piece.start)
            wide.store(stored)
        else:
            self._run_kernel(opened, stored, states)

    def _run_kernel(
        self, opened: OpenPiece, moments: list[torch.Tensor], states: list[dict[str, Any]]
    ) -> None:
        """Call the kernel once for each group, since each has its own rate and other settings."""
        first, second = moments[: len(states)], moments[len(states) :]
        counts = [state["step"] for state in states]
        rows = zip(opened.values.parts, opened.gradients, first, second, counts, strict=True)
        rows_by_group: dict[int, list[tuple[torch.Tensor, ...]]] = {}
        for part, row in zip(opened.piece.parts, rows, strict=True):
            rows_by_group.setdefault(self.group_of[part.weight], []).append(row)
        for number, own in rows_by_group.items():
            fused_adam(self._optim.param_groups[number], *zip(*own, strict=True))


def _has_plain_settings(optim: Optimizer, group: dict[str, Any]) -> bool:
    # Whoever has replaced the optimizer's `step` expects it to be called.
    if not can_fuse(optim, group) or "step" in vars(optim):
        return False
    lists_a_weight_twice = len(set(group["params"])) < len(group["params"])
    return not (group["amsgrad"] or isinstance(group["lr"], torch.Tensor) or lists_a_weight_twice)


def _suits_the_kernel(weight: torch.Tensor) -> bool:
    # A scalar's moments stay in fp32 whatever the `state_dtype`.
    return has_fused_kernel(weight) and weight.dtype != torch.float64 and weight.dim() > 0


def _first_state(weight: torch.Tensor, stored_type: torch.dtype) -> dict[str, torch.Tensor]:
    """Adam would make the same, but piece by piece in fp32, which takes more memory for a while."""
    zeros = partial(torch.zeros_like, dtype=stored_type, memory_format=torch.contiguous_format)
    count = torch.zeros((), dtype=torch.float32, device=weight.device)
    return {"step": count} | {key: zeros(weight) for key in _MOMENTS}


def _is_ready(weight: torch.Tensor, state: dict[str, Any], stored_type: torch.dtype) -> bool:
    """Whether the state is as `_first_state` makes it. The kernel checks little itself."""
    device = weight.device
    return (state["step"].device, state["step"].dtype) == (device, torch.float32) and all(
        (moment.device, moment.dtype) == (device, stored_type)
        and local_shard(moment).is_contiguous()
        for moment in map(state.__getitem__, _MOMENTS)
    )
