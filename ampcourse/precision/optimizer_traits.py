"""What we know of an optimizer's step, and so which short cuts give the same result."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import optim
from torch.optim import Optimizer

from ampcourse._torch_internals import (
    HOOKS_AFTER_STEP,
    HOOKS_BEFORE_STEP,
    has_global_step_hooks,
    is_fused,
)

_ADAMS = (optim.Adam, optim.AdamW)
_ELEMENT_BY_ELEMENT = (
    *(optim.SGD, optim.ASGD, optim.Rprop, optim.RMSprop, optim.Adagrad, optim.Adadelta),
    *(optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
)
_TENSOR_BY_TENSOR = (*_ELEMENT_BY_ELEMENT, optim.Adafactor, optim.Muon, optim.SparseAdam)


def treats_elements_alone(optimizer: object) -> bool:
    return type(optimizer) in _ELEMENT_BY_ELEMENT


def treats_tensors_alone(optimizer: object) -> bool:
    """Whether the optimizer's class is known to update each tensor on its own.

    Any other class may count its calls, or measure all the gradients together.
    """
    return type(optimizer) in _TENSOR_BY_TENSOR


def can_fuse(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Whether this is a group of Adam or AdamW whose settings allow torch's fused kernel."""
    return (
        type(optimizer) in _ADAMS
        and group["fused"] is not False
        and not (group["differentiable"] or isinstance(group["betas"][0], torch.Tensor))
    )


def has_fused_kernel(weight: torch.Tensor) -> bool:
    """Whether Adam's fused kernel can step this weight, or its fp32 copy."""
    return weight.is_floating_point() and (weight.is_cpu or weight.is_cuda)


def groups_to_fuse(optimizer: Optimizer, weights: list[torch.Tensor]) -> list[dict[str, Any]]:
    """The groups that do not set `fused`, and can have it for a step of these weights."""
    groups = optimizer.param_groups if all(map(has_fused_kernel, weights)) else []
    return [group for group in groups if can_fuse(optimizer, group) and not group["fused"]]


def require_fitting_moments(optimizer: Optimizer, weights: Iterable[torch.Tensor]) -> None:
    """Refuse moments of another shape than their weight's. The fused kernel would overrun them."""
    for weight in weights if type(optimizer) in _ADAMS else ():
        for key, value in optimizer.state.get(weight, {}).items():
            if key in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") and value.shape != weight.shape:
                raise ValueError(
                    f"A weight has the shape {tuple(weight.shape)}, but the optimizer's {key} for "
                    f"it has {tuple(value.shape)}. After you resize a weight, resize its moments "
                    "too, or drop them with `del optimizer.state[weight]`."
                )


def users_hooks(optimizer: object, name: str) -> list[Callable[..., Any]]:
    """Return the user's step hooks. `name` is HOOKS_BEFORE_STEP or HOOKS_AFTER_STEP."""
    hooks = getattr(optimizer, name, {}).values()
    return [hook for hook in hooks if hook is not refuse_direct_step]


def can_skip_on_device(optimizer: Any) -> bool:
    """Whether a fused kernel can read the overflow flag itself, so that Python need not wait."""
    if not (is_fused(optimizer) and treats_tensors_alone(optimizer)):
        return False
    # A hook would be called for a step that was skipped.
    own_hooks = users_hooks(optimizer, HOOKS_BEFORE_STEP) + users_hooks(optimizer, HOOKS_AFTER_STEP)
    if own_hooks or has_global_step_hooks():
        return False
    # Fused SGD leaves a new momentum buffer uninitialised when it skips.
    return all(
        optimizer.state.get(weight)
        for group in optimizer.param_groups
        if group.get("momentum")
        for weight in group["params"]
        if weight.grad is not None
    )


def refuse_direct_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    raise RuntimeError(
        "This optimizer is wrapped to update 16-bit weights in fp32, and stepping it directly "
        "would not change the model as it should. Step its wrapper, such as the optimizer that "
        "amp.initialize returned, or the runner's `optimizer`."
    )
