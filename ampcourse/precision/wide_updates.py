"""Give a 16-bit weight an update that is smaller than its gap, by stepping an fp32 copy of it.

The copies take the weights' places in the optimizer only for the length of its step. At all other
times `param_groups` holds the model's own weights, so each has one gradient, which everybody sees.
"""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer
from typing_extensions import override

from ampcourse._containers import map_tensors
from ampcourse._patching import replaced
from ampcourse._torch_internals import HOOKS_AFTER_STEP, HOOKS_BEFORE_STEP, never_compiled
from ampcourse.precision.gradients import put_gradient, widened
from ampcourse.precision.optimizer import MixedOptimizer
from ampcourse.precision.optimizer_traits import (
    refuse_direct_step,
    treats_tensors_alone,
    users_hooks,
)
from ampcourse.precision.scaler import LossScaler

Copies = dict[torch.Tensor, torch.Tensor]  # From each weight to its fp32 copy


class WideUpdates(MixedOptimizer):
    """What the wrappers for 16-bit weights share. A subclass implements `_update_weights`."""

    def __init__(self, optim: Optimizer, scaler: LossScaler) -> None:
        _require_own_groups(optim)
        self._weight_of: dict[torch.Tensor, torch.Tensor] = {}  # For the copies in the groups
        self._shapes: dict[torch.Tensor, torch.Size] = {}  # Of the weights that were adopted
        self._used_up: list[torch.Tensor] = []  # The weights whose gradients the last step cleared
        super().__init__(optim, scaler)
        self._follow_the_groups()
        _widen_state(optim)

    def _follow_the_groups(self) -> None:
        """Notice the weights that have come, gone or changed their shape.

        Programs that prune or grow a model edit the groups by hand.
        """
        weights = self.model_weights()
        for weight in weights:
            if self._shapes.get(weight) != weight.shape:
                self._adopt(weight)
                self._shapes[weight] = weight.shape
        for weight in self._shapes.keys() - weights:
            if self._is_given_up(weight):
                self._disown(weight)
                del self._shapes[weight]

    def _is_given_up(self, absent: torch.Tensor) -> bool:
        """A weight may come back into the groups, unless the program has dropped its state."""
        return bool(self.optim.state) and absent not in self.optim.state

    def _adopt(self, weight: torch.Tensor) -> None:
        """Prepare for a new weight, also for one in fp32 that may be about to be converted."""

    def _disown(self, weight: torch.Tensor) -> None:
        """Drop what was kept for a weight."""

    def _update_weights(self) -> None:
        """Step fp32 copies, and bring the result into the weights."""
        raise NotImplementedError

    @override
    def model_weights(self) -> list[torch.Tensor]:
        return [self._weight_of.get(tensor, tensor) for tensor in super().model_weights()]

    @override
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        known = set(self.model_weights())
        super().add_param_group(param_group)
        added = self.optim.param_groups[-1]["params"]
        if known.intersection(added):
            self.optim.param_groups.pop()
            raise ValueError("some parameters appear in more than one parameter group")
        self._follow_the_groups()

    @override
    def _claim_optim(self) -> None:
        super()._claim_optim()
        self.optim.register_step_pre_hook(refuse_direct_step)
        self.optim.register_load_state_dict_post_hook(_widen_state)

    @override
    @torch.no_grad()
    def unscale(self, *, checks: bool = True) -> None:
        if self._scaled_by:  # The true gradients may be too small for fp16.
            self._widen_gradients()
        super().unscale(checks=checks)

    def _widen_gradients(self) -> None:
        for weight, gradient in self._gradients().items():
            put_gradient(weight, widened(gradient))

    @override
    def _can_pass_on_the_closure(self) -> bool:
        return False

    @override
    @never_compiled  # The compiler cannot follow the copies as they come and go.
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return super().step(closure)

    @override
    def _step_if_finite(self) -> None:
        self._follow_the_groups()
        self._used_up = [w for w, gradient in self._gradients().items() if not gradient.is_sparse]
        super()._step_if_finite()
        self._clear_gradients()

    @override
    def zero_grad(self, set_to_none: bool = True) -> None:
        # A weight with a gradient of zero is stepped, so its momentum goes on moving it.
        for weight in () if set_to_none else self._used_up:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight, dtype=weight.grad_dtype)
        self._used_up = []
        super().zero_grad(set_to_none)

    def _clear_gradients(self) -> None:
        for weight in self.model_weights():
            weight.grad = None

    @override
    def _can_skip_on_device(self) -> bool:
        return False  # What we do around the optimizer's step would not know of it.

    @override
    def _update(self) -> None:
        """Update the weights, with the optimizer's hooks around all of it to see the real ones."""
        optim = self.optim
        for hook in users_hooks(optim, HOOKS_BEFORE_STEP):
            hook(optim, (optim,), {})
        with (
            replaced(optim, HOOKS_BEFORE_STEP, {}),
            replaced(optim, HOOKS_AFTER_STEP, {}),
            torch.no_grad(),
        ):
            self._update_weights()
        for hook in users_hooks(optim, HOOKS_AFTER_STEP):
            hook(optim, (optim,), {})

    def _replace(self, replacements: Copies) -> None:
        """Put other tensors into the optimizer's groups, and hand each the state of the old."""
        for group in self.optim.param_groups:
            group["params"] = [replacements.get(tensor, tensor) for tensor in group["params"]]
        for old, new in replacements.items():
            if old in self.optim.state:
                self.optim.state[new] = self.optim.state.pop(old)

    @contextmanager
    def _in_place_of_the_weights(self, copies: Copies) -> Iterator[None]:
        weight_of = {copy: weight for weight, copy in copies.items()}
        self._replace(copies)
        try:
            with replaced(self, "_weight_of", self._weight_of | weight_of):
                yield
        finally:
            self._replace(weight_of)

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._follow_the_groups()
        super().load_state_dict(state_dict)

    @override
    def _load_inner(self, state_dict: dict[str, Any]) -> None:
        """Load the inner optimizer's state in fp32.

        Torch casts the state to the type of each weight, so show it empty fp32 ones.
        """
        stepped = super().model_weights()
        with self._in_place_of_the_weights(
            {t: t.new_empty(0, dtype=wide_type(t)) for t in stepped}
        ):
            super()._load_inner(state_dict)


def wide_type(weight: torch.Tensor) -> torch.dtype:
    return torch.promote_types(weight.dtype, torch.float32)


def _widen_state(optim: Optimizer) -> None:
    """Convert to fp32 the state that the optimizer has made or loaded in the weights' type."""
    for weight, state in optim.state.items():
        optim.state[weight] = map_tensors(widened, state)


def widen_replaced_state(
    optim: Optimizer, state: dict[Any, Any], keep: Container[Any] = ()
) -> None:
    """Widen the entries of one weight's state that a program has replaced by 16-bit ones.

    `zeros_like(weight)` makes such an entry. Another library's optimizer may want one of its own.
    """
    for key, value in state.items() if treats_tensors_alone(optim) else ():
        if isinstance(value, torch.Tensor) and key not in keep:
            state[key] = widened(value)


def _require_own_groups(optim: Optimizer) -> None:
    """Refuse an optimizer that wraps another with groups of its own.

    An optimizer that hands its work to another would step the weights, and not our copies.
    """
    for inner in vars(optim).values():
        if not isinstance(inner, Optimizer) or isinstance(inner, MixedOptimizer):
            continue
        if [*map(id, inner.param_groups)] != [*map(id, optim.param_groups)]:
            raise TypeError(
                f"{type(optim).__name__} steps the weights through an inner optimizer with groups "
                "of its own, where they cannot be widened to fp32. Wrap a plain optimizer."
            )
