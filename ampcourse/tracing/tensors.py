"""Which tensors have values that can be read, and how to get at them."""

from typing import Any

import torch
from torch.nn.parameter import is_lazy

from ampcourse._containers import tensors_in
from ampcourse._torch_internals import is_func_wrapper, is_symbolic_zero, sparse_values

_OWN_CLASSES = (torch.Tensor, torch.nn.Parameter)


def is_narrow(tensor: torch.Tensor) -> bool:
    return is_narrow_type(tensor.dtype)


def is_narrow_type(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize < 4


def widened(tensor: torch.Tensor) -> torch.Tensor:
    if is_narrow(tensor):
        return tensor.float()
    return tensor.to(torch.complex64) if tensor.dtype is torch.complex32 else tensor


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether a tensor's class runs its own operations, as a DTensor or 8-bit state does.

    A subclass that only adds a label is no wrapper.
    """
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def inner_tensors(tensor: Any) -> list[torch.Tensor]:
    """The tensors in which a wrapper says that it keeps its values."""
    if not (is_wrapper(tensor) and hasattr(tensor, "__tensor_flatten__")):
        return []
    return tensors_in([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]])


def unwrapped(tensor: torch.Tensor) -> list[torch.Tensor]:
    inner = inner_tensors(tensor)
    return [plain for part in inner for plain in unwrapped(part)] if inner else [tensor]


def has_memory(tensor: torch.Tensor) -> bool:
    """Whether its values lie in a storage of its own, where we can read them."""
    return not (_is_placeholder(tensor) or hidden_kind(tensor))


def _is_placeholder(tensor: torch.Tensor) -> bool:
    """Whether it is a lazy weight, a forward-mode zero or a wrapper of torch.func."""
    return is_lazy(tensor) or is_symbolic_zero(tensor) or is_func_wrapper(tensor)


def hidden_kind(tensor: torch.Tensor) -> str:
    """The kind of tensor, if that keeps its values from us. Reading them could end the process."""
    if is_plain(tensor):
        return ""
    if is_wrapper(tensor):
        return f"tensors of the class {type(tensor).__name__}"
    if tensor.is_meta or tensor.is_nested:
        return "meta tensors" if tensor.is_meta else "nested tensors"
    if tensor.layout != torch.strided:
        return "" if tensor.is_sparse else f"{str(tensor.layout).removeprefix('torch.')} tensors"
    return "" if _is_placeholder(tensor) or not is_freed(tensor) else "tensors with freed memory"


def is_freed(tensor: torch.Tensor) -> bool:
    """Whether a tensor's storage is too small for it.

    FSDP and offloading shrink a storage to nothing, while its tensors keep their shapes.
    """
    room = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
    if room > 0 and room >= tensor.numel():
        return False
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return bool(tensor.numel() > 0 and room <= last)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor is dense and has readable values. Each operation asks several times."""
    if type(tensor) not in _OWN_CLASSES and (is_wrapper(tensor) or is_lazy(tensor)):
        return False
    if tensor.is_meta or tensor.is_nested or is_symbolic_zero(tensor) or is_func_wrapper(tensor):
        return False
    return tensor.layout is torch.strided and tensor.numel() > 0 and not is_freed(tensor)


def float_values(tensor: torch.Tensor) -> torch.Tensor | None:
    """The real numbers in a tensor, or None if it has none that can be looked at."""
    if not is_plain(tensor):
        is_sparse = has_memory(tensor) and tensor.is_sparse
        return float_values(sparse_values(tensor)) if is_sparse else None
    if tensor.is_floating_point():
        return tensor
    if tensor.is_complex():
        return float_values(torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor))
    return None


def floats_in(values: Any) -> list[torch.Tensor]:
    """Return the readable float tensors among `values`. A sharded one gives this rank's shard."""
    found = []
    for value in values:
        if not isinstance(value, torch.Tensor):
            found += floats_in(tensors_in(value))
        elif (floats := float_values(value)) is not None:
            found.append(floats)
        elif type(value) not in _OWN_CLASSES:
            found += floats_in(inner_tensors(value))
    return found


def storages_of(values: Any) -> set[torch.UntypedStorage]:
    return {tensor.untyped_storage() for tensor in floats_in(values)}
