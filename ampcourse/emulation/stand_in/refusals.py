"""What only a real GPU can do gets one message that names it."""

import re
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NoReturn

import torch

from ampcourse._patching import around
from ampcourse._torch_internals import START_DRIVER, build_extension_point
from ampcourse.emulation.stand_in.answers import answer_for


class NeedsGPUError(RuntimeError):
    """The code needs a real GPU. The message names the part that does, and a way around it.

    Example:
        >>> try:
        ...     with ampcourse.emulate_gpu(cuda=True):
        ...         torch.cuda.CUDAGraph()
        ... except ampcourse.NeedsGPUError as error:
        ...     print(error)
    """


_GRAPHS = "A CUDA graph", "Call the step directly: a graph changes its speed, not its results."
_TRITON = "Without the package triton, a Triton kernel", "Install it, or use plain PyTorch."
_EXTENSION = "A CUDA extension", "Use the same computation in plain PyTorch."
_FLASH = (
    "flash-attn",
    'Use scaled_dot_product_attention, or attn_implementation="sdpa" in transformers.',
)
# Whatever gets to the driver has passed the stand-in by.
_DRIVER = (
    "This use of CUDA's driver",
    "If it only makes or moves a tensor, it runs in compiled code or in a thread that is older "
    "than the emulation.",
)
_SENSORS = ("utilization", "memory_usage", "device_memory_used", "temperature", "power_draw")
# Other libraries are not ours to change, so we know them by their packages, or by their errors.
_PACKAGES = {
    **dict.fromkeys(("flash_attn", "flash_attn_interface", "flash_attn_2_cuda"), _FLASH),
    **{
        name: (f"{name}, which has CUDA kernels of its own,", _EXTENSION[1])
        for name in ("cupy", "xformers", "transformer_engine", "amp_C", "pycuda", "mamba_ssm")
    },
}
_MESSAGES = {
    r"no module named 'triton'": _TRITON,
    r"0 active drivers": ("Triton's driver", _EXTENSION[1]),
    r"flash.?attention.?[234] has been toggled on": _FLASH,
    r"must be a cuda tensor|libcuda(rt)?\.so": _EXTENSION,
    r"no nvidia driver|cuda driver version|not linked with support for cuda": _DRIVER,
}


def _refusal(what: str, way_around: str) -> NeedsGPUError:
    return NeedsGPUError(f"{what} needs a real GPU, and cannot run on the stand-in. {way_around}")


def kernel_refusal(kernel: Callable[..., Any], cause: BaseException) -> NeedsGPUError:
    return _refusal(
        f"The Triton kernel {kernel.__module__}.{kernel.__name__}",
        f"Triton's interpreter stopped at {cause!r}. {_EXTENSION[1]}",
    )


def block_scales_refusal() -> NeedsGPUError:
    return _refusal(
        "An fp8 product with a scale for each block", "Use one scale for each row or each tensor."
    )


def as_refusal(error: BaseException) -> NeedsGPUError | None:
    """The refusal that explains an error, or None if the error is the program's own."""
    if not isinstance(error, Exception):
        return None
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = [frame.f_globals.get("__name__", "") for frame in frames]
    for module in (*modules, error.name or "" if isinstance(error, ImportError) else ""):
        if known := _PACKAGES.get(module.partition(".")[0]):
            return _refusal(*known)
    if isinstance(error, NeedsGPUError):
        return error
    if found := re.match(r"Could not run '(\S+)' with arguments from the 'CPU' back", str(error)):
        return _refusal(f"The operator {found[1]}, which has no CPU kernel,", _EXTENSION[1])
    for pattern, known in _MESSAGES.items():
        if re.search(pattern, str(error), re.IGNORECASE):
            return _refusal(*known)
    return None


def install(undo: ExitStack) -> None:
    graph = type("CUDAGraph", (), {"__init__": _refusing(*_GRAPHS)})
    answer_for(undo, torch.accelerator, {"Graph": graph})
    answers = {
        "CUDAGraph": graph,
        **dict.fromkeys(("make_graphed_callables", "graph_pool_handle"), _refusing(*_GRAPHS)),
        **{name: _refusing(f"torch.cuda.{name}", "Leave the call out.") for name in _SENSORS},
    }
    answer_for(undo, torch.cuda, answers)
    undo.enter_context(around(*build_extension_point(), _build_extension))
    undo.enter_context(around(*START_DRIVER, _start_driver))


def _refusing(what: str, way_around: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise _refusal(what, way_around)

    return refuse


def _start_driver(_: Any) -> NoReturn:
    frames = (frame for frame, _ in traceback.walk_stack(None))
    calls = [f for f in frames if f.f_globals.get("__name__", "").startswith("torch.cuda")]
    if calls:
        name = f"{calls[-1].f_globals['__name__']}.{calls[-1].f_code.co_name}"
        raise _refusal(name, "Leave the call out, or import it after the emulation has started.")
    raise _refusal(*_DRIVER)


def _build_extension(
    build: Callable[..., Any], name: str, sources: Any, *args: Any, **kw: Any
) -> Any:
    files = [sources] if isinstance(sources, str) else sources
    if any(str(file).endswith(".cu") for file in files):
        raise _refusal(f'The CUDA extension "{name}"', _EXTENSION[1])
    return build(name, sources, *args, **kw)
