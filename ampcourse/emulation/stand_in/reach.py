"""Carry the stand-in to where torch does not take a function mode by itself."""

import multiprocessing.spawn
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import reduce_storage

from ampcourse._containers import tensors_in
from ampcourse._patching import around, replaced
from ampcourse._torch_internals import (
    CHECKPOINT_COMPARISONS,
    FROM_DLPACK,
    GROUP_TENSORS,
    MAKE_NESTED,
    PRINT_TENSOR,
    RUN_BACKWARD,
    DefaultDeviceMode,
    factories,
    function_modes,
    make_fake_point,
    pop_function_mode,
    push_function_mode,
    torchscript_call_points,
    without_function_modes,
)
from ampcourse.emulation.dispatch import unseen_by_function_modes
from ampcourse.emulation.stand_in.calls import StandInMode, compute
from ampcourse.emulation.stand_in.places import (
    CPU,
    first_place,
    memory_of,
    place_of,
    place_of_address,
    place_of_memory,
    places_of,
    put,
    this_thread,
    unsure_of_places,
)
from ampcourse.emulation.stand_in.running import run as run_in_place

_mode = StandInMode()


def enter_this_thread() -> None:
    if _mode not in function_modes():
        push_function_mode(_mode)


def _leave_this_thread() -> None:
    """Take the stand-in's mode off this thread's stack, and leave all other modes on it."""
    for mode in reversed([pop_function_mode() for _ in function_modes()]):
        if mode is not _mode:
            push_function_mode(mode)


@contextmanager
def _entered() -> Iterator[None]:
    with ExitStack() as undo:
        if _mode not in function_modes():
            enter_this_thread()
            undo.callback(_leave_this_thread)
        yield


def install(undo: ExitStack, new_emulation: Callable[[], Any]) -> None:
    def prepare_child(prepare: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
        return prepare(*args) | {"ampcourse": _StartsWhenUnpickled(new_emulation())}

    _mode.is_on = True
    undo.callback(setattr, _mode, "is_on", False)
    undo.callback(_leave_this_thread)
    if not _default_is_cuda():
        undo.callback(_drop_a_default_of_cuda)
    undo.enter_context(around(*RUN_BACKWARD, _run_backward))
    undo.enter_context(around(*PRINT_TENSOR, _print_tensor))
    undo.enter_context(around(saved_tensors_hooks, "__init__", _hook_saved_tensors))
    # Checkpointing compares the devices of an operation's inner results, whose place we never see.
    comparisons = getattr(*CHECKPOINT_COMPARISONS).items()
    by_real_device = {name: partial(unseen_by_function_modes, read) for name, read in comparisons}
    undo.enter_context(replaced(*CHECKPOINT_COMPARISONS, by_real_device))
    # A fake tensor that said "cuda" would make autograd start the driver, and end the process.
    undo.enter_context(around(*make_fake_point(), unseen_by_function_modes))
    undo.enter_context(around(DefaultDeviceMode, "__torch_function__", _apply_default_device))
    for point in torchscript_call_points():
        undo.enter_context(around(*point, _run_torchscript))
    undo.enter_context(around(*MAKE_NESTED, partial(unseen_by_function_modes, compute)))
    undo.enter_context(around(*GROUP_TENSORS, _group_by_place))
    undo.enter_context(around(*FROM_DLPACK, _from_dlpack))
    ForkingPickler.register(torch.UntypedStorage, _send_storage)
    undo.callback(ForkingPickler.register, torch.UntypedStorage, reduce_storage)
    undo.enter_context(around(threading.Thread, "start", _start_thread))
    undo.enter_context(around(multiprocessing.spawn, "get_preparation_data", prepare_child))


def _run_backward(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run the backward pass with the stand-in's mode on.

    A mode is off inside a call that it handles, and the backward pass is such a call.
    """
    with without_function_modes():
        place = first_place(args)
    outer, this_thread.running_on = this_thread.running_on, place
    try:
        with _in_autograd():
            return run(*args, **kwargs)
    finally:
        this_thread.running_on = outer


@contextmanager
def _in_autograd() -> Iterator[None]:
    """Enter the stand-in's mode for code that autograd calls.

    Autograd makes tensors that we never see, so its hooks may meet one without its place.
    """
    with unsure_of_places(), _entered():
        yield


def _print_tensor(as_text: Callable[..., str], tensor: torch.Tensor, **kwargs: Any) -> str:
    """Format a tensor with the stand-in's mode on, so that the text names its device."""
    with _entered():
        return as_text(tensor, **kwargs)


def _hook_saved_tensors(
    init: Callable[..., None], hooks: Any, pack_hook: Callable[[Any], Any], unpack_hook: Any
) -> None:
    """Run the pack hook of `saved_tensors_hooks` in the stand-in's mode.

    That hook runs inside an operation, and may pin memory to offload a tensor.
    """
    init(hooks, _in_autograd()(pack_hook), unpack_hook)


def _run_torchscript(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run TorchScript code as one call, since its interpreter calls no function mode."""
    with without_function_modes():
        tensors = tensors_in((args, kwargs))
        return run_in_place(call, args, kwargs, first_place(tensors), CPU in places_of(tensors))


def _group_by_place(group: Callable[..., Any], lists: Any, with_indices: bool = False) -> Any:
    """Group tensors by the device that they say they are on.

    Optimizers and clipping group their tensors in C++, and move numbers to each group's key.
    """
    with without_function_modes():
        positions: dict[torch.device | None, list[int]] = {}
        for position, tensor in enumerate(lists[0]):
            positions.setdefault(None if tensor is None else place_of(tensor), []).append(position)
    if not any(positions) or any(len(each) not in (0, len(lists[0])) for each in lists):
        return group(lists, with_indices)
    groups = {}
    for place, chosen in positions.items():
        parts = [[each[position] for position in chosen] if each else [] for each in lists]
        for (device, dtype), (tensors, indices) in group(parts, with_indices).items():
            groups[place or device, dtype] = tensors, [chosen[index] for index in indices]
    return groups


def _from_dlpack(convert: Callable[[Any], torch.Tensor], capsule: Any) -> torch.Tensor:
    """Keep the device of a tensor from DLPack, which has a new storage around the old memory."""
    tensor = convert(capsule)
    if place := place_of_address(tensor.data_ptr()):
        put(memory_of(tensor), place, has_values=False)
    return tensor


def _send_storage(storage: torch.UntypedStorage) -> Any:
    """Pickle a storage for another process, together with its device."""
    recipe, place = reduce_storage(storage), place_of_memory(storage)
    return (_receive_storage, (place, *recipe)) if place else recipe


def _receive_storage(place: torch.device, rebuild: Callable[..., Any], arguments: Any) -> Any:
    storage = rebuild(*arguments)
    put(storage, place)
    return storage


def _apply_default_device(
    apply: Callable[..., Any], mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    """Let the stand-in see a factory's call when the default device is "cuda".

    Torch's mode for the default device always comes last, so ours has not seen its "cuda".
    """
    if mode.device.type == "cuda" and func in factories():
        with _entered():
            return apply(mode, func, types, args, kwargs)
    return apply(mode, func, types, args, kwargs)


def _default_is_cuda() -> bool:
    modes = (mode for mode in function_modes() if isinstance(mode, DefaultDeviceMode))
    return any(mode.device.type == "cuda" for mode in modes)


def _drop_a_default_of_cuda() -> None:
    """Unset "cuda" as the default device, or each new tensor would fail without the stand-in."""
    if _default_is_cuda():
        torch.set_default_device(None)


def _start_thread(start: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
    run = thread.run

    def run_inside() -> None:
        del vars(thread)["run"]  # It refers to the thread, which would then never be freed.
        with _entered():
            run()

    vars(thread)["run"] = run_inside
    start(thread)


class _StartsWhenUnpickled:
    """Starts the emulation in a spawned process, which unpickles this before the script.

    A forked process inherits the emulation.
    """

    def __init__(self, emulation: Any) -> None:
        self._emulation = emulation

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self._emulation).start, (self._emulation,)
