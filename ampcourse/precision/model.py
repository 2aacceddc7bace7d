"""The model wrapper: run a forward pass as a policy says."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from types import CodeType
from typing import Any

import torch
from torch import nn

from ampcourse._containers import cast_floats, tensors_in
from ampcourse._torch_internals import is_checkpointing, number_of, running_node
from ampcourse.precision.conversion import convert_weights
from ampcourse.precision.gradients import widened
from ampcourse.precision.layer_precision import LayerPrecision
from ampcourse.precision.policy import Policy


@dataclass
class Casts:
    """What Apex keeps for the whole program. `dtype` is that of the latest O1, or else None."""

    dtype: torch.dtype | None = None
    are_disabled: bool = False


CASTS = Casts()


def call_with_policy(
    policy: Policy, owner: object, function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Call `function`, on the device of `owner`'s tensors or else of the arguments."""
    if policy.autocast is None:
        result = function(*args, **kwargs)
    else:
        with torch.autocast(device_type_of(owner, args, kwargs), policy.autocast):
            result = function(*args, **kwargs)
    return result if policy.outputs is None else cast_floats(result, policy.outputs)


def device_type_of(owner: object, *arguments: Any) -> str:
    if isinstance(owner, nn.Module):
        for tensor in chain(owner.parameters(), owner.buffers()):
            return tensor.device.type
    first = next(iter(arguments[0]), None)
    if isinstance(first, torch.Tensor) and first.dim():
        return first.device.type
    types = [tensor.device.type for tensor in tensors_in(arguments)]
    # Scalars and lengths often stay on the CPU beside data that is on a GPU.
    return next((kind for kind in types if kind != "cpu"), "cpu")


class MixedForward:
    """Takes the place of one module's `forward`, so that the module stays the object that it was.

    Unlike a closure, it follows its module through deepcopy and pickling.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.replaced: Callable[..., Any] | None = vars(module).get("forward")
        self.policy: Policy | None = None
        # Every module of a model that has a precision plan has one of these.
        self.layer: LayerPrecision | None = None
        # An attached Guard. It is given the module, its unguarded forward, and the arguments.
        self.guard: Callable[[nn.Module, Callable[..., Any], Any, Any], Any] | None = None
        # What `layer` was before a Guard changed it, each with the last autograd node of its time
        self.former_layers: list[tuple[int, LayerPrecision | None]] = []
        self._has_recomputed = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"former_layers": []}  # A copy has no part in those nodes.

    @classmethod
    def of(cls, module: nn.Module) -> "MixedForward | None":
        """Find a module's MixedForward, also if a library such as Accelerate has wrapped it."""
        forward = vars(module).get("forward")
        while forward is not None and not isinstance(forward, cls):
            forward = getattr(forward, "__wrapped__", getattr(forward, "__func__", None))
        return forward

    @classmethod
    def install(cls, module: nn.Module) -> "MixedForward":
        if (forward := cls.of(module)) is None:
            module.forward = forward = cls(module)
        return forward

    def remove_if_idle(self) -> None:
        if not (self.policy or self.layer or self.guard) and self.module.forward is self:
            del self.module.forward
            if self.replaced:
                self.module.forward = self.replaced

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The `forward` that was replaced. Accelerate follows this to take its autocast off."""
        if self.replaced is None:
            raise AttributeError("__wrapped__")
        return self.replaced

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and args[0] is self.module:  # A library has bound it like a method.
            args = args[1:]
        if self.guard is None:
            return self._unguarded(*args, **kwargs)
        return self.guard(self.module, self._unguarded, args, kwargs)

    def _unguarded(self, *args: Any, **kwargs: Any) -> Any:
        if self.policy is None or (self.policy.autocast and CASTS.are_disabled):
            return self._as_planned(*args, **kwargs)
        # With a plan each layer casts its own inputs, so that a promoted one can get them wide.
        narrows = self._layer_of_this_pass() is None or not self.policy.is_16_bit
        if self.policy.weights is not None and narrows:
            args, kwargs = cast_floats((args, kwargs), self.policy.weights)
        return call_with_policy(self.policy, self.module, self._as_planned, args, kwargs)

    def _as_planned(self, *args: Any, **kwargs: Any) -> Any:
        layer = self._layer_of_this_pass()
        if layer is None or layer.has_nothing_to_do(self.module):
            return self._original(*args, **kwargs)
        device = device_type_of(None, args, kwargs, list(self.module.parameters(recurse=False)))
        return layer.call(self.module, self._original, device, args, kwargs)

    def _layer_of_this_pass(self) -> LayerPrecision | None:
        """Return the setting for this pass. One that checkpointing repeats keeps its first."""
        if torch.compiler.is_compiling() or not self.former_layers:
            return self.layer
        if (node := running_node()) is not None and is_checkpointing():
            self._has_recomputed, number = True, number_of(node)
            return next((layer for last, layer in self.former_layers if number <= last), self.layer)
        if self._has_recomputed and node is None:  # Those passes have had their backward pass.
            self.former_layers, self._has_recomputed = [], False
        return self.layer

    def _original(self, *args: Any, **kwargs: Any) -> Any:
        if self.replaced is None:
            return type(self.module).forward(self.module, *args, **kwargs)
        return self.replaced(*args, **kwargs)

    @property
    def __code__(self) -> CodeType:
        """The code of the model's own `forward`, whose file and line torch.export reads."""
        return getattr(type(self.module).forward, "__code__", self._original.__code__)

    @property
    def __signature__(self) -> inspect.Signature:
        """The signature of the model's own `forward`, by which libraries choose arguments."""
        return inspect.signature(self.replaced or type(self.module).forward.__get__(self.module))


def apply_policy(model: nn.Module, policy: Policy) -> None:
    """Convert the model in place."""
    if policy.weights is not None:
        convert_weights(model, policy.weights, policy.float_norms)
        for module in model.modules() if policy.is_16_bit else ():
            module.register_state_dict_post_hook(_save_in_fp32)
    MixedForward.install(model).policy = policy


def _save_in_fp32(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Widen a module's tensors in its state dict, so that every level saves alike, as in Apex."""
    for name, _ in chain(module.named_parameters("", False), module.named_buffers("", False)):
        saved = state.get(prefix + name)
        if isinstance(saved, torch.Tensor) and not isinstance(saved, nn.Parameter):
            state[prefix + name] = widened(saved)


def policy_of(model: nn.Module) -> Policy | None:
    """The policy that has been applied to the model, or to any part of it."""
    forwards = filter(None, map(MixedForward.of, model.modules()))
    return next((forward.policy for forward in forwards if forward.policy), None)
