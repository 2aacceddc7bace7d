"""GradScaler with what it lacks: a static scale, a floor, and any number of unscalings a step.

It goes through GradScaler's own methods, thanks to `_Gradients`: to GradScaler that looks like a
fused optimizer, so it can be unscaled, and is handed the overflow flag with no wait for the device.
"""

import math
import weakref
from typing import Any, Protocol

import torch

from ampcourse._torch_internals import scale_tensor
from ampcourse.precision.gradients import multiply

# Gradients that need a lower scale than this are beyond help in fp16.
MIN_SCALE = 2.0**-24


class ScaledOptimizer(Protocol):
    """What a LossScaler needs of the optimizers that share it."""

    optim: torch.optim.Optimizer

    def model_weights(self) -> list[torch.Tensor]: ...
    def before_backward(self, scaler: "LossScaler") -> None: ...
    def after_backward(self) -> None: ...
    def unscale(self, *, checks: bool = True) -> None: ...
    def scaled_gradients(self, scaler: "LossScaler") -> list[torch.Tensor]: ...
    def has_step_ahead(self) -> bool: ...


class _Gradients:
    _step_supports_amp_scaling = True
    found_inf: torch.Tensor  # GradScaler sets it for the time of `step`.

    def __init__(self, owner: ScaledOptimizer, holders: list[torch.Tensor]) -> None:
        self.owner = owner
        self.param_groups = [{"params": holders}]

    def step(self) -> torch.Tensor:
        return self.found_inf


class LossScaler(torch.amp.GradScaler):
    """One loss scale for one or several optimizers. It is updated once they have all stepped."""

    def __init__(
        self,
        device: str,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        *,
        static: bool = False,
        min_scale: float = MIN_SCALE,
        max_scale: float = math.inf,
    ) -> None:
        _require_between("init_scale", init_scale, 0, torch.finfo(torch.float32).max)
        _require_between("growth_factor", growth_factor, 1, math.inf)
        _require_between("backoff_factor", backoff_factor, 0, 1)
        _require_between("min_loss_scale", min_scale, 0, math.inf)
        if not min_scale <= max_scale:
            raise ValueError(f"max_loss_scale is {max_scale}. Use at least {min_scale}.")
        if isinstance(growth_interval, bool) or not (
            isinstance(growth_interval, int) and growth_interval > 0
        ):
            raise ValueError(f"growth_interval is {growth_interval!r}. Use a positive integer.")
        start = float(init_scale if static else min(max(init_scale, min_scale), max_scale))
        super().__init__(device, start, growth_factor, backoff_factor, growth_interval, enabled)
        self._start, self.static_scale = start, start if static else None
        self.min_scale, self.max_scale = float(min_scale), float(max_scale)
        # Weak, since `amp` keeps the latest scaler, and must not keep its optimizers' memory.
        self._optimizers: list[weakref.ref[ScaledOptimizer]] = []
        # GradScaler knows these by their id, so they have to stay alive until the update.
        self._checked: list[_Gradients] = []
        self._update_is_due = False

    @property
    def optimizers(self) -> list[ScaledOptimizer]:
        return [alive for reference in self._optimizers if (alive := reference()) is not None]

    def serve(self, optimizer: ScaledOptimizer) -> None:
        self._optimizers.append(weakref.ref(optimizer))

    def factor(self) -> torch.Tensor:
        """The scale as a tensor. Unlike `get_scale`, it does not wait for the device."""
        scale = scale_tensor(self)
        return torch.tensor(self.get_scale()) if scale is None else scale

    def is_a_power_of_two(self) -> bool:
        """Whether the scale always is one, so that dividing by it loses no digit."""
        settings = self._start, self.get_growth_factor(), self.get_backoff_factor()
        limits = self.min_scale, self.max_scale
        return all(math.frexp(number)[0] in (0.5, math.inf) for number in (*settings, *limits))

    def scale(self, outputs: Any) -> Any:
        self.catch_up()
        for optimizer in self.optimizers:
            optimizer.before_backward(self)
        return super().scale(outputs)

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """Unscale as GradScaler does, but through the wrapper, or `step` would unscale again."""
        for ours in self.optimizers:
            if any(optimizer is each for each in (ours, ours.optim)):
                return ours.unscale()
        return super().unscale_(optimizer)

    def unscale_gradients(
        self, owner: ScaledOptimizer, holders: list[torch.Tensor]
    ) -> torch.Tensor:
        """Unscale the fp32 `.grad` of each holder. The result is nonzero if one is not finite."""
        gradients: Any = _Gradients(owner, holders)
        super().unscale_(gradients)
        return self._overflow_in(gradients)

    def check_gradients(self, owner: ScaledOptimizer, holders: list[torch.Tensor]) -> torch.Tensor:
        """Test the gradients for inf and NaN without unscaling them. They may be in fp16."""
        return self._overflow_in(_Gradients(owner, holders))

    def _overflow_in(self, gradients: Any) -> torch.Tensor:
        overflow: Any = super().step(gradients)
        vars(gradients).clear()
        self._checked.append(gradients)
        return overflow

    def after_step(self) -> None:
        self._update_is_due = bool(self._checked)
        if not any(o.has_step_ahead() or o.scaled_gradients(self) for o in self.optimizers):
            self.catch_up()

    def catch_up(self) -> None:
        """Do the update that a step made due, without waiting for the other optimizers."""
        if not self._update_is_due:
            return
        leftovers = [g for optimizer in self.optimizers for g in optimizer.scaled_gradients(self)]
        before = self.factor().clone() if leftovers else None
        self.update(self.static_scale)
        self._checked, self._update_is_due = [], False
        if self.static_scale is None:
            self.factor().clamp_(self.min_scale, self.max_scale)
        if before is not None:
            multiply(leftovers, self.factor() / before)

    def state_dict(self) -> dict[str, Any]:
        self.catch_up()
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a saved scale, unless the state is empty or this scale is static."""
        if state_dict and self.static_scale is None:
            _require_between("The saved loss scale", state_dict.get("scale"), 0, math.inf)
            self.catch_up()
            super().load_state_dict(state_dict)
            self._start = state_dict["scale"]

    def __getstate__(self) -> dict[str, Any]:
        self.catch_up()
        return super().__getstate__() | {"_optimizers": self.optimizers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        references = [weakref.ref(optimizer) for optimizer in state["_optimizers"]]
        super().__setstate__(state | {"_optimizers": references})


def _require_between(name: str, value: Any, low: float, high: float) -> None:
    if isinstance(value, bool) or not (isinstance(value, int | float) and low < value < high):
        limit = f" and below {high:g}" if high < 1e38 else ""
        raise ValueError(f"{name} is {value!r}. Use a finite number above {low:g}{limit}.")
