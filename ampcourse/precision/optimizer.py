"""The optimizer wrapper: loss scaling and skipped steps.

Gradients carry the loss scale only during a backward pass. Between that and the step they are the
true ones, so code that clips or logs them needs to know nothing about the scale.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from ampcourse._patching import replaced
from ampcourse._torch_internals import count_writes
from ampcourse.numerics.formats import SIXTEEN_BITS
from ampcourse.precision.backward import scaled_loss
from ampcourse.precision.errors import LossScaleError
from ampcourse.precision.gradients import (
    clip,
    gradients_of,
    has_peers,
    multiply,
    narrow_gradients,
    widened,
)
from ampcourse.precision.optimizer_traits import can_skip_on_device
from ampcourse.precision.policy import LossScale
from ampcourse.precision.scaler import LossScaler
from ampcourse.precision.skips import Skips

STATE_FORMAT = 1
_SCALER_IN_GROUP = "ampcourse_scaler"
_FOR_EACH_WEIGHT = ("master_weights", "kahan_compensation")
_OUR_KEYS = (
    *("ampcourse_format", "scaler", "skipped_in_a_row", "stochastic_rounding"),
    *_FOR_EACH_WEIGHT,
)


def scaler_for(optimizer: Optimizer, loss_scale: LossScale, **settings: Any) -> LossScaler:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"Expected a torch optimizer, but got a {type(optimizer).__name__}.")
    devices = (weight.device.type for group in optimizer.param_groups for weight in group["params"])
    if isinstance(loss_scale, float):
        settings |= {"init_scale": loss_scale, "static": True}
    return LossScaler(next(devices, "cpu"), enabled=loss_scale is not None, **settings)


def wrapper_of(optimizer: Optimizer) -> "MixedOptimizer | None":
    return optimizer if isinstance(optimizer, MixedOptimizer) else vars(optimizer).get("_wrapper")


def require_unwrapped(optimizer: Optimizer) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"Expected a torch optimizer, but got a {type(optimizer).__name__}.")
    if wrapper_of(optimizer):
        raise RuntimeError(
            "This optimizer is set up for mixed precision already, and twice would unscale twice. "
            "Go on with the optimizer that the first call returned, or make a new one."
        )
    if hasattr(optimizer, "gradient_state"):
        raise RuntimeError(
            "Accelerate has prepared this optimizer, and now decides which of its steps are taken. "
            "Wrap the plain optimizer first, and give the wrapper to accelerator.prepare."
        )


class MixedOptimizer(Optimizer):
    """Steps `optim`, and shares its parameter groups, its state and its hooks."""

    #: This many skipped steps in a row raise LossScaleError.
    max_skipped_steps = 50
    # Or a GradScaler would find a fused `optim`'s flag, and expect this class to unscale for it.
    _step_supports_amp_scaling = False

    def __init__(self, optim: Optimizer, scaler: LossScaler) -> None:
        # Optimizer.__init__ would make groups and state of its own.
        require_unwrapped(optim)
        self.optim, self.scaler = optim, scaler
        self._skips = Skips()
        self._scaled_by: LossScaler | None = None  # None while the gradients are the true ones
        self._latest_scaler: LossScaler | None = None  # None until this step's first scaled loss
        self._overflows: list[torch.Tensor] = []  # Any flag that is not zero skips the next step.
        self._checked: list[tuple[int, int]] = []  # The versions of the gradients in those flags
        self._before_unscaling: dict[torch.Tensor, torch.Tensor] = {}
        self.scalers: list[LossScaler] = []  # One for each loss, as Apex's `num_losses` asks
        self.add_scaler(scaler)
        self._claim_optim()

    def add_scaler(self, scaler: LossScaler) -> None:
        """Let one more loss, with a scale of its own, send gradients to this optimizer.

        :meta private:
        """
        self.scalers.append(scaler)
        scaler.serve(self)

    def _claim_optim(self) -> None:
        vars(self.optim)["_wrapper"] = self

    def release(self) -> None:
        """Let `optim` be wrapped again later.

        :meta private:
        """
        del vars(self.optim)["_wrapper"]

    @property
    def step_was_skipped(self) -> bool:
        """Whether the last step was skipped. With a fused optimizer, this waits for the device."""
        return self._skips.read().latest

    @property
    def skipped_steps(self) -> int:
        """How many steps this wrapper has skipped since it was made."""
        return self._skips.read().total

    def model_weights(self) -> list[torch.Tensor]:
        """The model's own tensors that this optimizer trains."""
        return [weight for group in self.optim.param_groups for weight in group["params"]]

    # The backward pass

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        """Use this in place of `loss.backward()`. It leaves the true gradients."""
        with scaled_loss(loss, self.scaler) as scaled:
            scaled.backward(**options)
        for optimizer in self.scaler.optimizers:
            optimizer.after_backward()

    def before_backward(self, scaler: LossScaler) -> None:
        """Scale the gradients that are there, since scaled ones are about to be added to them.

        :meta private:
        """
        if scaler.is_enabled():
            self._scale_gradients(scaler)
        narrow_gradients(self.model_weights())  # DDP takes them only in their weights' type.

    def _scale_gradients(self, scaler: LossScaler) -> None:
        earlier = self._gradients()
        if not self._has_gradients():  # model.zero_grad() may have been called.
            self._forget_gradients()
        former, self._scaled_by, self._latest_scaler = self._scaled_by, scaler, scaler
        self._checked = []
        if earlier and former is not scaler:
            self._remove_known_overflows(earlier)
            self._rescale(earlier, scaler.factor() / former.factor() if former else scaler.factor())

    def after_backward(self) -> None:
        """Finish a backward pass, so that the gradients are the true ones. `backward` calls it.

        :meta private:
        """
        self.unscale()

    def _remove_known_overflows(self, gradients: dict[torch.Tensor, torch.Tensor]) -> None:
        """Zero the inf and NaN that one loss has caused, or the next loss's scale would fall too.

        The step is skipped all the same.
        """
        if len(self.scalers) > 1 and self._overflows:
            for gradient in gradients.values():
                gradient.nan_to_num_(0, 0, 0)

    @torch.no_grad()
    def _rescale(self, gradients: dict[torch.Tensor, torch.Tensor], factor: torch.Tensor) -> None:
        """Scale the gradients again. One that nobody has changed gets back its very bits."""
        copies, self._before_unscaling = self._before_unscaling, {}
        for weight in gradients.keys() & copies.keys():
            gradient, copy, scale = gradients.pop(weight), copies[weight], factor.to(weight.device)
            gradient.copy_(torch.where(copy * (1 / scale) == gradient, copy, gradient * scale))
        multiply(gradients.values(), factor)

    @torch.no_grad()
    def unscale(self, *, checks: bool = True) -> None:
        """Make the gradients the true ones, if they are not yet.

        Args:
            checks: Whether an overflow in them skips the next step and lowers the scale.
        """
        if self._scaled_by is None:
            return
        gradients, scaler, self._scaled_by = self._gradients(), self._scaled_by, None
        if not (gradients and checks):
            multiply(gradients.values(), 1 / scaler.factor())
            return
        if not scaler.is_a_power_of_two():  # Then a further backward pass cannot undo the division.
            self._before_unscaling = {
                weight: gradient.clone()
                for weight, gradient in gradients.items()
                if weight.dtype not in SIXTEEN_BITS and not gradient.is_sparse
            }
        narrow = {w: _fp32_holder(w) for w, g in gradients.items() if g.dtype in SIXTEEN_BITS}
        holders = [narrow.get(weight, weight) for weight in gradients]
        self._overflows.append(scaler.unscale_gradients(self, holders))
        for weight, holder in narrow.items():
            weight.grad = holder.grad.to(weight.dtype)
        self._checked = _versions(gradients_of(gradients))

    @staticmethod
    def unscale_together(optimizers: Sequence["MixedOptimizer"]) -> None:
        """Unscale several optimizers, so that an overflow in one skips the next step of all.

        :meta private:
        """
        new_flags = []
        for optimizer in optimizers:
            known = len(optimizer._overflows)
            optimizer.unscale()
            new_flags += optimizer._overflows[known:]
            del optimizer._overflows[known:]
        for optimizer in optimizers:
            device = optimizer.model_weights()[0].device if new_flags else None
            optimizer._overflows += [flag.to(device) for flag in new_flags]

    def clip_grad_norm(self, model: torch.nn.Module, max_norm: float) -> torch.Tensor | None:
        """Clip the model's true gradients and return their norm. Nothing for max_norm <= 0."""
        if max_norm <= 0:
            return None
        for optimizer in self.scaler.optimizers:
            optimizer.unscale()
        # Nobody clears the gradients of the other weights, so they would grow to fill the norm.
        stepped = {weight for each in self.scaler.optimizers for weight in each.model_weights()}
        return clip((weight for weight in model.parameters() if weight in stepped), max_norm)

    def _gradients(self) -> dict[torch.Tensor, torch.Tensor]:
        return gradients_of(self.model_weights())

    def _has_gradients(self) -> bool:
        return any(weight.grad is not None for weight in self.model_weights())

    def scaled_gradients(self, scaler: LossScaler) -> list[torch.Tensor]:
        """The gradients that are still multiplied by the scale of `scaler`.

        :meta private:
        """
        return list(self._gradients().values()) if self._scaled_by is scaler else []

    def has_step_ahead(self) -> bool:
        """Whether gradients have been checked, and neither used nor cleared since.

        :meta private:
        """
        return bool(self._overflows)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients. An overflow in them then lowers the scale, but skips no step."""
        self.optim.zero_grad(set_to_none)
        self._forget_gradients()

    def _forget_gradients(self) -> None:
        """Drop the overflows of cleared gradients. They skip no step, but the scale has to fall.

        Otherwise a loop that passes over each step whose norm is not finite would never train.
        """
        flags, self._overflows, self._before_unscaling = self._overflows, [], {}
        if any(flags):
            for scaler in self.scalers:
                scaler.after_step()

    # The step

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step, unless the gradients overflowed. `step_was_skipped` then says which it was."""
        if not self.scaler.is_enabled() and self._can_pass_on_the_closure():
            return self.optim.step() if closure is None else self.optim.step(closure)
        if isinstance(self.optim, torch.optim.LBFGS):
            raise TypeError("LBFGS repeats the backward pass within a step. Use bf16 autocast.")
        with torch.enable_grad():
            loss = closure() if closure else None
        self._require_scaled_loss()
        self._step_if_finite()
        for scaler in self.scalers:
            scaler.after_step()
        if self._skips.have_reached(self.max_skipped_steps):
            raise self._give_up()
        return loss

    def _can_pass_on_the_closure(self) -> bool:
        return True

    def _step_if_finite(self) -> None:
        self._prepare_gradients()
        scaler, self._latest_scaler = self._latest_scaler, None
        gradients = self._gradients() if scaler else {}
        # A loop that averages gradients by hand brings in other ranks' overflows, with no trace.
        if scaler and gradients and (has_peers() or _versions(gradients) != self._checked):
            self._overflows.append(scaler.check_gradients(self, _checkable(gradients)))
        flags, self._overflows, self._before_unscaling = self._overflows, [], {}
        overflow = sum(flags[1:], flags[0]) if flags else None
        if overflow is not None and self._can_skip_on_device():
            with replaced(self.optim, "found_inf", overflow.clamp(max=1)):
                self._update()
            self._skips.note(overflow)
        else:
            self._skips.note(bool(overflow))
            if not self.step_was_skipped:
                self._update()

    def _prepare_gradients(self) -> None:
        self.unscale()

    def _can_skip_on_device(self) -> bool:
        return can_skip_on_device(self.optim)

    def _update(self) -> None:
        self.optim.step()

    def _require_scaled_loss(self) -> None:
        if self._latest_scaler or not self.scaler.is_enabled():
            return
        if self.scaler.static_scale == 1:
            self.scaler.scale(torch.ones(()))  # A plain backward pass is the same, so check it.
        elif any(gradient.any() for gradient in self._gradients().values()):
            raise RuntimeError(
                "These gradients did not come from this optimizer's loss scale. Call "
                "optimizer.backward(loss) or amp.scale_loss in place of loss.backward(). "
                "Optimizers that share a loss have to be set up together, as a list. If a "
                "framework does the backward pass, leave the loss scale to the framework."
            )

    def _give_up(self) -> LossScaleError:
        count, self._skips.in_a_row = self._skips.in_a_row, 0
        advice = "If the loss itself is finite, look for an infinite gradient, such as sqrt's at 0"
        if self.scaler.static_scale not in (None, 1):
            advice = 'If the loss itself is finite, try loss_scale="dynamic"'
        return LossScaleError(
            f"{count} steps in a row had inf or NaN gradients and were skipped, with the loss "
            f"scale now at {self.scaler.get_scale():g}. These steps did not change the weights. If "
            "the loss is not finite, no scale can help: check the inputs, try bfloat16, or run the "
            f"layer that overflows in fp32. {advice}."
        )

    # The rest of an optimizer's interface

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of weights to the wrapped optimizer."""
        self.optim.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The plain optimizer's state with more keys, which a plain optimizer ignores."""
        state = self.optim.state_dict()
        state |= {"ampcourse_format": STATE_FORMAT, "scaler": self.scaler.state_dict()}
        state["skipped_in_a_row"] = self._skips.read().in_a_row
        if state["scaler"]:
            # torch.distributed's get_state_dict keeps nothing but the state and the groups.
            state["param_groups"][0][_SCALER_IN_GROUP] = dict(state["scaler"])
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state, also a plain optimizer's. Without a scale in it, the scale stays."""
        if state_dict.get("ampcourse_format", 0) > STATE_FORMAT:
            raise ValueError(
                f"This optimizer state has format {state_dict['ampcourse_format']}, and this "
                f"ampcourse reads up to {STATE_FORMAT}. Upgrade ampcourse."
            )
        shapes = [weight.shape for weight in self.model_weights()]
        for key in state_dict.keys() & _FOR_EACH_WEIGHT:
            if [tensor.shape for tensor in state_dict[key]] != shapes:
                raise ValueError("This optimizer state is for parameters of other shapes.")
        self._load_inner({key: part for key, part in state_dict.items() if key not in _OUR_KEYS})
        in_group = self.optim.param_groups[0].pop(_SCALER_IN_GROUP, {})
        self.scaler.load_state_dict(state_dict.get("scaler", in_group))
        self._skips.read().in_a_row = state_dict.get("skipped_in_a_row", 0)

    def _load_inner(self, state_dict: dict[str, Any]) -> None:
        self.optim.load_state_dict(state_dict)

    def __getattr__(self, name: str) -> Any:
        if name == "optim":  # Not set yet, while unpickling.
            raise AttributeError(name)
        return getattr(self.optim, name)

    def __setattr__(self, name: str, value: Any) -> None:
        shared = name in ("param_groups", "state", "defaults")
        object.__setattr__(self.optim if shared else self, name, value)

    def __getstate__(self) -> dict[str, Any]:
        # A scheduler replaces `step` by a function that is bound to this very object.
        return {name: value for name, value in vars(self).items() if name != "step"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Programs also call this to reset an optimizer, with nothing but a new "state".
        for name, value in state.items():
            setattr(self, name, value)
        if "optim" in state:
            self._claim_optim()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.optim})"


def _versions(gradients: dict[torch.Tensor, torch.Tensor]) -> list[tuple[int, int]]:
    """Return a mark for each gradient, which changes when it is replaced or written to."""
    return [(id(gradient), count_writes(gradient)) for gradient in gradients.values()]


def _checkable(gradients: dict[torch.Tensor, torch.Tensor]) -> list[torch.Tensor]:
    """Return tensors whose gradients GradScaler can check.

    GradScaler cannot check bf16 on CUDA, nor sparse fp16 on the CPU.
    """
    return [
        _fp32_holder(weight) if gradient.dtype == torch.bfloat16 or gradient.is_sparse else weight
        for weight, gradient in gradients.items()
    ]


def _fp32_holder(weight: Any) -> Any:
    """A tensor with no memory of its own whose `.grad` is the weight's in fp32."""
    gradient = widened(weight.grad)
    holder = torch.zeros((), dtype=gradient.dtype, device=weight.device).expand(weight.shape)
    holder.grad = gradient
    return holder
