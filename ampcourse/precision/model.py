"""The model wrapper: run a forward pass as a policy says."""

import inspect
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import nn

from ampcourse.precision.containers import cast_floats, tensors_in
from ampcourse.precision.conversion import convert_weights
from ampcourse.precision.policy import Policy


def call_with_policy(
    policy: Policy, owner: object, function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Call `function`, on the device of `owner`'s tensors or else of the arguments."""
    if policy.weights is not None:
        args, kwargs = cast_floats((args, kwargs), policy.weights)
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
    types = [tensor.device.type for tensor in tensors_in(arguments)]
    # Scalars and lengths often stay on the CPU beside data that is on a GPU.
    return next((kind for kind in types if kind != "cpu"), "cpu")


class WrappedForward:
    """Takes the place of one module's `forward`, so that the module stays the object that it was.

    Unlike a closure, it follows its module through deepcopy and pickling.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.replaced: Callable[..., Any] | None = vars(module).get("forward")

    def original(self, *args: Any, **kwargs: Any) -> Any:
        if self.replaced is None:
            return type(self.module).forward(self.module, *args, **kwargs)
        return self.replaced(*args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """Libraries read it to decide which arguments to pass."""
        return inspect.signature(self.replaced or type(self.module).forward.__get__(self.module))


class PolicyForward(WrappedForward):
    def __init__(self, module: nn.Module, policy: Policy) -> None:
        super().__init__(module)
        self.policy = policy

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call_with_policy(self.policy, self.module, self.original, args, kwargs)


def apply_policy(model: nn.Module, policy: Policy) -> None:
    """Convert the model in place."""
    if policy.weights is not None:
        convert_weights(model, policy.weights, policy.float_norms)
    model.forward = PolicyForward(model, policy)


def policy_of(model: nn.Module) -> Policy | None:
    """The policy that has been applied to the model, or to any part of it."""
    for module in model.modules():
        forward = vars(module).get("forward")
        while isinstance(forward, WrappedForward):
            if isinstance(forward, PolicyForward):
                return forward.policy
            forward = forward.replaced
    return None
