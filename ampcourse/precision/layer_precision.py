"""How one module computes under a precision plan. Its stored tensors never change their type."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ampcourse._containers import cast_floats, tensors_in
from ampcourse._torch_internals import (
    function_modes,
    is_in_backward_pass,
    own_buffers,
    own_parameters,
    pop_function_mode,
    push_function_mode,
)
from ampcourse.numerics.formats import SIXTEEN_BITS
from ampcourse.precision.conversion import BATCH_NORMS


class _Place(threading.local):
    is_out_of_reach = False  # Inside a module whose computation the plan cannot have changed


_PLACE = _Place()


@dataclass(frozen=True)
class LayerPrecision:
    """One module's setting: `own` is its own, and `inherited` that of its nearest parent.

    Each module knows both, because activation checkpointing calls it again without its parents.
    """

    own: torch.dtype | None
    inherited: torch.dtype | None
    is_layer: bool
    has_setting_below: bool = True

    @property
    def dtype(self) -> torch.dtype | None:
        return self.own or self.inherited

    def has_nothing_to_do(self, module: nn.Module) -> bool:
        """A quick test for the many modules that a small plan does not concern."""
        if torch.compiler.is_compiling() or not _PLACE.is_out_of_reach:
            return False
        if self.dtype or self.has_setting_below:  # Shared with a part that the plan does reach
            return False
        return not self.is_layer or _stored_type(module) in (None, torch.float32)

    def call(
        self, module: nn.Module, forward: Callable[..., Any], device: str, args: Any, kwargs: Any
    ) -> Any:
        dtype = self.dtype
        autocasts = torch.is_autocast_enabled(device) if dtype is None else dtype != torch.float32
        input_type = self._input_type(module, autocasts)
        if input_type is not None:
            args, kwargs = cast_floats((args, kwargs), input_type)
        if dtype is None and autocasts and self._is_out_of_reach(device, args, kwargs):
            with _out_of_reach():
                return forward(*args, **kwargs)
        with _autocast_as(dtype, device), _matching_types(self.is_layer):
            if dtype is None:
                return forward(*args, **kwargs)
            if getattr(module, "sparse", False) is True:
                # A sparse gradient cannot pass through a cast, and a look-up loses nothing anyway.
                return cast_floats(forward(*args, **kwargs), dtype)
            originals = _swap_in_casts(module, dtype)
            try:
                return forward(*args, **kwargs)
            finally:
                _swap_back(module, originals)

    def _is_out_of_reach(self, device: str, args: Any, kwargs: Any) -> bool:
        """Nothing in it is set, and no input has a type that a setting could have given it."""
        if self.has_setting_below or self.is_layer or torch.compiler.is_compiling():
            return False
        types = {t.dtype for t in tensors_in((args, kwargs)) if t.is_floating_point()}
        return types <= {torch.get_autocast_dtype(device)}

    def _input_type(self, module: nn.Module, autocasts: bool) -> torch.dtype | None:
        if self.own or self.inherited == torch.float32:
            return self.dtype
        if not self.is_layer:
            return None
        stored = _stored_type(module)
        if not stored or (
            stored == torch.float32 and (autocasts or isinstance(module, BATCH_NORMS))
        ):
            return None
        return self.dtype or stored


def _stored_type(module: nn.Module) -> torch.dtype | None:
    for store in (own_parameters(module), own_buffers(module)):
        for tensor in store.values():
            if tensor is not None and tensor.dtype.is_floating_point:
                return tensor.dtype
    return None


def is_layer(module: nn.Module) -> bool:
    """Whether the module is one operation on its weights, which needs inputs of their type.

    A hand-written norm is not: it is made of operations that take any mix of types.
    """
    if isinstance(module, nn.MultiheadAttention):
        return True
    if any(name != "parametrizations" for name, _ in module.named_children()):
        return False
    built_in = type(module).forward.__module__.startswith("torch.nn.")
    return built_in or any(weight.dim() > 1 for weight in module.parameters())


def _autocast_as(dtype: torch.dtype | None, device: str) -> AbstractContextManager[Any]:
    current = (
        torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
    )
    if dtype is None or dtype == current:
        return nullcontext()
    if dtype == torch.float32:
        return torch.autocast(device, enabled=False)
    # The cache does not tell fp16 copies of a weight from bf16 ones.
    return torch.autocast(device, dtype, cache_enabled=False)


def _swap_in_casts(module: nn.Module, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Let the module see its 16-bit tensors in `dtype`. Gradients flow back through the casts."""
    originals = {}
    stores: tuple[Any, ...] = (own_parameters(module), own_buffers(module))
    for store in stores:
        for name, tensor in list(store.items()):
            if tensor is not None and tensor.dtype in SIXTEEN_BITS and tensor.dtype != dtype:
                originals[name], store[name] = tensor, tensor.to(dtype)
    return originals


def _swap_back(module: nn.Module, originals: dict[str, Any]) -> None:
    for name, original in originals.items():
        if name in own_parameters(module):
            own_parameters(module)[name] = original
            continue
        used: Any = own_buffers(module)[name]
        if used is None or used.shape != original.shape:  # The module has put in a new one.
            own_buffers(module)[name] = cast_floats(used, original.dtype)
            continue
        with torch.no_grad():
            # Only what the module changed, since a detour through bf16 would cost digits.
            original.copy_(torch.where(original.to(used.dtype) == used, original, used))
        own_buffers(module)[name] = original


_NEED_EQUAL_TYPES = frozenset(
    [
        *(
            getattr(owner, name)
            for owner in (torch, torch.Tensor)
            for name in ("matmul", "mm", "bmm", "mv", "dot", "addmm", "baddbmm", "lerp", "cross")
        ),
        *(torch.Tensor.__matmul__, torch.einsum, torch.tensordot, torch.cdist),
        *(F.linear, F.bilinear, F.conv1d, F.conv2d, F.conv3d, F.prelu, F.grid_sample),
        *(F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
        *(F.layer_norm, F.group_norm, F.rms_norm),
        *(F.scaled_dot_product_attention, F.multi_head_attention_forward),
    ]
)


# Autocast covers none of these. The in-place ones have no choice but the type of their target.
_WRITES = ("index_add", "index_copy", "index_put", "scatter", "scatter_add", "masked_scatter")
_WRITE_TO_COPY = frozenset(
    getattr(owner, name) for owner in (torch, torch.Tensor) for name in _WRITES
)
_WRITE_IN_PLACE = frozenset(
    [torch.Tensor.__setitem__, *(getattr(torch.Tensor, f"{n}_") for n in _WRITES)]
)
_MATCHED = _NEED_EQUAL_TYPES | _WRITE_TO_COPY | _WRITE_IN_PLACE


class _MatchTypes(TorchFunctionMode):
    """Casts to the wider type where a module's code mixes a promoted result and a 16-bit tensor.

    Any mode also keeps torch's fused transformer from bypassing the layers in evaluation.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _MATCHED and "out" not in kwargs:
            floats = [t for t in tensors_in((args, kwargs)) if t.is_floating_point()]
            dtypes = [tensor.dtype for tensor in floats]
            if len(set(dtypes)) > 1 and not (
                func in _NEED_EQUAL_TYPES and torch.is_autocast_enabled(floats[0].device.type)
            ):
                common = (
                    dtypes[0] if func in _WRITE_IN_PLACE else reduce(torch.promote_types, dtypes)
                )
                args, kwargs = cast_floats((args, kwargs), common)
        return func(*args, **kwargs)


@contextmanager
def _out_of_reach() -> Iterator[None]:
    """Take `_MatchTypes` off meanwhile, since it slows each operation."""
    modes, was_out_of_reach = function_modes(), _PLACE.is_out_of_reach
    ours = pop_function_mode() if modes and isinstance(modes[-1], _MatchTypes) else None
    _PLACE.is_out_of_reach = True
    try:
        yield
    finally:
        _PLACE.is_out_of_reach = was_out_of_reach
        if ours:
            push_function_mode(ours)


def _matching_types(is_layer: bool) -> AbstractContextManager[Any]:
    # Stacked modes cost nothing once compiled, and in eager mode each would slow every operation.
    if torch.compiler.is_compiling():
        return nullcontext() if is_layer else _MatchTypes()
    if any(isinstance(mode, _MatchTypes) for mode in function_modes()):
        return nullcontext()
    if is_in_backward_pass():
        # Checkpointing is running some parent's code again, which goes on after this module has
        # returned. So leave the mode on. Autograd resets the modes when the recomputation is over.
        _MatchTypes().__enter__()
        return nullcontext()
    return nullcontext() if is_layer else _MatchTypes()
