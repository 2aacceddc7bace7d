"""What we know of an optimizer's step, and so which short cuts give the same result."""

from collections.abc import Callable
from typing import Any

import torch
from torch import optim

from ampcourse._torch_internals import (
    HOOKS_AFTER_STEP,
    HOOKS_BEFORE_STEP,
    has_global_step_hooks,
    is_fused,
)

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


def groups_to_fuse(
    optimizer: Any, dtype: torch.dtype, device: torch.device
) -> list[dict[str, Any]]:
    """The groups that do not set `fused`, if torch has a fused kernel for this type and device."""
    has_kernel = dtype == torch.float32 and device.type in ("cpu", "cuda")
    if type(optimizer) not in (optim.Adam, optim.AdamW) or not has_kernel:
        return []
    return [
        group
        for group in optimizer.param_groups
        if group["fused"] is None
        and not (group["differentiable"] or isinstance(group["betas"][0], torch.Tensor))
    ]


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


def refuse_direct_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    raise RuntimeError(
        "This optimizer is wrapped to update 16-bit weights in fp32, and stepping it directly "
        "would not change the model as it should. Step its wrapper, such as the optimizer that "
        "amp.initialize returned, or the runner's `optimizer`."
    )
