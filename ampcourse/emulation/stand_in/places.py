"""Which tensors are on the stand-in device, and how many bytes they take.

A tensor's place is that of its storage. So views, `.data` and a Parameter made from a tensor share
it without our help, and it is forgotten when the memory is freed.
"""

import os
import threading
import weakref
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ampcourse._containers import tensors_in
from ampcourse._torch_internals import is_func_wrapper, unwrap_func_wrapper, without_function_modes

CPU = torch.device("cpu")
# What CUDA's error messages call the types
SCALAR_TYPE_NAMES = {
    getattr(torch, f"{name}Tensor").dtype: name
    for name in (
        "BFloat16",
        "Bool",
        "Byte",
        "Char",
        "Double",
        "Float",
        "Half",
        "Int",
        "Long",
        "Short",
    )
}
_PLAIN = (torch.Tensor, torch.nn.Parameter)


class _Entry(weakref.ref):
    __slots__ = ("key", "nbytes", "place")
    key: int
    nbytes: int
    place: torch.device


@dataclass
class _Usage:
    current: int = 0
    peak: int = 0


class _ThisThread(threading.local):
    index = 0  # What "cuda" without a number means
    # The place of the running call, for the kernels under it. In a backward pass, the loss's.
    running_on: torch.device | None = None
    is_unsure_of_places = False


_entries: dict[int, _Entry] = {}
usage, this_thread = _Usage(), _ThisThread()


@contextmanager
def unsure_of_places() -> Iterator[None]:
    """Allow a mix of devices inside the block, where a tensor may lack its record of one."""
    outer, this_thread.is_unsure_of_places = this_thread.is_unsure_of_places, True
    try:
        yield
    finally:
        this_thread.is_unsure_of_places = outer


def device_count() -> int:
    """Return the number of stand-in devices: one, or under torchrun one for each local rank."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def cuda_device(value: Any) -> torch.device | None:
    """The CUDA device that a string, an index or a device names, or None if it names none."""
    if isinstance(value, int) and not isinstance(value, bool):
        value = torch.device("cuda", value)
    elif isinstance(value, str) and value.startswith("cuda"):
        value = torch.device(value)
    if not (isinstance(value, torch.device) and value.type == "cuda"):
        return None
    if value.index and value.index >= device_count():  # c10/cuda/CUDAMiscFunctions.cpp
        raise torch.AcceleratorError(
            "CUDA error: invalid device ordinal\n"
            "GPU device may be out of range, do you have enough GPUs?"
        )
    return torch.device("cuda", this_thread.index) if value.index is None else value


def memory_of(tensor: torch.Tensor) -> Any:
    """Return the tensor's storage, or the tensor itself if it has none, like a sparse one."""
    try:
        if type(tensor) in _PLAIN:
            return tensor.untyped_storage()
        with without_function_modes():
            return tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):
        return memory_of(unwrap_func_wrapper(tensor)) if is_func_wrapper(tensor) else tensor


def _is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether its class runs the operations, on tensors inside it, as DTensor does."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _inner_tensors(wrapper: Any) -> list[torch.Tensor]:
    try:
        return tensors_in([getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]])
    except AttributeError:  # Its class does not say, or it is still being built.
        return []


def place_of(tensor: torch.Tensor) -> torch.device | None:
    """Return the stand-in device that a tensor is on, or None if it is on none."""
    if entry := _entries.get(id(memory_of(tensor))):
        return entry.place
    return first_place(_inner_tensors(tensor)) if _is_wrapper(tensor) else None


def is_on_the_cpu(tensor: torch.Tensor) -> bool:
    """Whether a tensor is surely on the CPU.

    We can tell that only of a dense tensor with values of its own.
    """
    memory = memory_of(tensor)
    is_dense = isinstance(memory, torch.UntypedStorage) and not _is_wrapper(tensor)
    return is_dense and id(memory) not in _entries and memory.device == CPU


def places_of(arguments: Iterable[Any]) -> list[torch.device]:
    """The different places of the tensors among them, with the CPU as one."""
    found = []
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            place = place_of(argument) or (CPU if is_on_the_cpu(argument) else None)
            if place and place not in found:
                found.append(place)
        elif isinstance(argument, list | tuple):
            found += [place for place in places_of(argument) if place not in found]
    return found


def first_place(arguments: Iterable[Any]) -> torch.device | None:
    """The place of the first tensor among them that is on the stand-in device."""
    return next((place for place in places_of(arguments) if place is not CPU), None)


def scalar_type_name(tensor: torch.Tensor) -> str:
    return SCALAR_TYPE_NAMES.get(tensor.dtype, str(tensor.dtype))


def type_name(tensor: torch.Tensor) -> str:
    return f"torch.{'cuda.' if place_of(tensor) else ''}{scalar_type_name(tensor)}Tensor"


def place_of_memory(memory: Any) -> torch.device | None:
    return entry.place if (entry := _entries.get(id(memory))) else None


def place_of_address(address: int) -> torch.device | None:
    """The device of the storage that holds this address. The search goes through all of them."""
    for entry in list(_entries.values()):
        memory = entry() if entry.nbytes else None
        if memory is not None and 0 <= address - memory.data_ptr() < memory.nbytes():
            return entry.place
    return None


def put(memory: Any, place: torch.device, has_values: bool = True) -> None:
    if id(memory) not in _entries:
        entry = _entries[id(memory)] = _Entry(memory, _forget)
        entry.key, entry.place = id(memory), place
        is_counted = has_values and isinstance(memory, torch.UntypedStorage)
        entry.nbytes = memory.nbytes() if is_counted else 0
        usage.current += entry.nbytes
        usage.peak = max(usage.peak, usage.current)


def put_results(results: Any, place: torch.device | None, but: Container[int] = ()) -> None:
    """Record that the tensors in `results` are on this device, unless they have one already.

    `but` has the ids of storages that are to be left out.
    """
    if place is None:
        return
    for tensor in tensors_in((results,)):
        memory = memory_of(tensor)
        if tensor.is_cpu and id(memory) not in but:
            inner = _inner_tensors(tensor) if _is_wrapper(tensor) else []
            put(memory, place, has_values=not inner)
            if inner:
                put_results(inner, place, but)


def forget(memory: Any) -> None:
    _forget(_entries[id(memory)])


def _forget(entry: _Entry, entries: dict[int, _Entry] = _entries, usage: _Usage = usage) -> None:
    """Drop the record of a storage that has been freed.

    The defaults keep their own references, since tensors are still freed while Python shuts down.
    """
    del entries[entry.key]
    usage.current -= entry.nbytes
