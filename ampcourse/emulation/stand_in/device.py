"""Install all parts of the stand-in device, so that one call removes them again."""

import gc
import os
import re
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

import torch

from ampcourse.emulation.gpus import Gpu
from ampcourse.emulation.stand_in import (
    attention,
    autocast,
    compiling,
    device_scalars,
    generators,
    gradients,
    kernels,
    legacy_types,
    limits,
    memory,
    queries,
    ranks,
    reach,
    refusals,
    streams,
    tf32,
    triton_kernels,
)
from ampcourse.emulation.stand_in.reach import enter_this_thread

__all__ = ["enter_this_thread", "install"]

_PARTS = (
    *(attention, autocast, generators, gradients, kernels, legacy_types, limits),
    *(device_scalars, ranks, refusals, streams, tf32, triton_kernels),
)
_HUB_KERNELS = "USE_HUB_KERNELS"
_CachedFunction = type(torch.get_device_module)
# These are remembered, since a later gc.freeze() would hide them from the search.
_cached_questions: WeakSet[Any] = WeakSet([torch.get_device_module])


def install(gpu: Callable[[], Gpu], new_emulation: Callable[[], Any]) -> ExitStack:
    """Switch the stand-in device on, and return the stack that switches it off.

    `new_emulation` makes the emulation that a spawned process starts.
    """
    with ExitStack() as undo:
        # This imports the compiler, which must take its note of torch before we change anything.
        compiling.install(undo)
        _warn_if_accelerate_has_chosen()
        # On a GPU, transformers would download CUDA kernels. This is its documented switch.
        if os.environ.get(_HUB_KERNELS) is None:
            os.environ[_HUB_KERNELS] = "0"
            undo.callback(os.environ.pop, _HUB_KERNELS, None)
        reach.install(undo, new_emulation)
        queries.install(undo, gpu)
        memory.install(undo, gpu)
        for part in _PARTS:
            part.install(undo)
        return undo.pop_all()


def _warn_if_accelerate_has_chosen() -> None:
    state = sys.modules.get("accelerate.state")
    if state and state.is_initialized() and state.AcceleratorState().device.type != "cuda":
        warnings.warn(
            "Accelerate has already chosen the CPU, and keeps that for the whole process. "
            "It and Trainer will not use the stand-in device or fp16. Restart Python, and start "
            "the emulation first.",
            stacklevel=5,
        )


def forget_cached_answers() -> None:
    """Clear the caches of functions like is_torch_cuda_available, which libraries ask once."""
    _cached_questions.update(
        found
        for found in gc.get_referrers(_CachedFunction)
        if type(found) is _CachedFunction and _asks_about_the_gpu(found.__wrapped__)
    )
    for question in _cached_questions:
        question.cache_clear()


def _asks_about_the_gpu(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    if code is None or not re.match(r"_*(is|has|check)_", code.co_name):
        return False
    return any(re.search("cuda|accelerator|mps", name) for name in (code.co_name, *code.co_names))
