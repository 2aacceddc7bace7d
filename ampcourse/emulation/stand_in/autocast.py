"""Let CUDA's autocast drive the CPU's, since it is the CPU that runs the operations.

Torch keeps a state for each device. Here the CPU's real state is CUDA's while that is on, and
otherwise the one that the program has set for the CPU. So `autocast("cpu", enabled=False)` does not
switch CUDA's off, just as on a GPU.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from ampcourse._containers import map_tensors
from ampcourse._patching import around
from ampcourse._torch_internals import without_cpu_autocast

_is_enabled, _set_enabled = torch.is_autocast_enabled, torch.set_autocast_enabled
_get_dtype, _set_dtype = torch.get_autocast_dtype, torch.set_autocast_dtype
_TORCHVISION_IN_FP32 = frozenset(
    f"torchvision.{name}" for name in ("deform_conv2d", "ps_roi_align", "ps_roi_pool", "roi_pool")
)


class _Hidden(threading.local):
    """The program's state for the CPU, while CUDA's has taken its place."""

    state: dict[str, Any] | None = None


_hidden = _Hidden()


def for_a_call(*, on_device: bool) -> AbstractContextManager[None] | None:
    """Return a context in which only the autocast of the call's own device applies.

    Return None if torch's present state is right already.
    """
    if on_device:
        return without_cpu_autocast() if _hidden.state is None and _is_enabled("cpu") else None
    if _hidden.state is None:
        return None
    return _with_the_cpus_type() if _hidden.state["enabled"] else without_cpu_autocast()


@contextmanager
def _with_the_cpus_type() -> Iterator[None]:
    _give_back()
    try:
        yield
    finally:
        _take_over()


def with_cudas_casts(operator: Callable[..., Any]) -> Callable[..., Any]:
    """Give torchvision's operators their CUDA autocast: fp32 inside, and the input's type out."""
    if _hidden.state is None or str(operator) not in _TORCHVISION_IN_FP32:
        return operator

    def in_fp32(*args: Any) -> Any:
        with without_cpu_autocast():
            result = operator(*map_tensors(torch.Tensor.float, args))
        dtype = args[0].dtype
        return map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, result)

    return in_fp32


def install(undo: ExitStack) -> None:
    undo.callback(_give_back)
    for key, getter, setter in (
        ("enabled", "is_autocast_enabled", "set_autocast_enabled"),
        ("dtype", "get_autocast_dtype", "set_autocast_dtype"),
    ):
        undo.enter_context(around(torch, getter, _reading(key)))
        undo.enter_context(around(torch, setter, _writing(key)))


def _reading(key: str) -> Callable[..., Any]:
    def read(get: Callable[..., Any], device_type: str = "cuda") -> Any:
        return _hidden.state[key] if device_type == "cpu" and _hidden.state else get(device_type)

    return read


def _writing(key: str) -> Callable[..., None]:
    def write(set_real: Callable[..., None], *arguments: Any) -> None:
        if arguments[0] == "cpu" and _hidden.state:
            _hidden.state[key] = arguments[1]
            return
        set_real(*arguments)
        if _is_enabled("cuda"):
            _take_over()
        else:
            _give_back()

    return write


def _take_over() -> None:
    _hidden.state = _hidden.state or {"enabled": _is_enabled("cpu"), "dtype": _get_dtype("cpu")}
    _set_enabled("cpu", True)
    _set_dtype("cpu", _get_dtype("cuda"))


def _give_back() -> None:
    if state := _hidden.state:
        _set_enabled("cpu", state["enabled"])
        _set_dtype("cpu", state["dtype"])
    _hidden.state = None
