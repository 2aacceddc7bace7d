"""Streams, events and profilers. The CPU finishes each operation at once, so nothing waits."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any, Self

import torch

from ampcourse._patching import around, replaced
from ampcourse._torch_internals import COPY_STREAMS, SLEEP
from ampcourse.emulation.stand_in.answers import always, answer_for, do_nothing
from ampcourse.emulation.stand_in.places import cuda_device


class Event:
    """A CUDA event that reads the wall clock, and so times the emulation and not a GPU."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self._seconds: float | None = None

    def record(self, stream: Any = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        if self._seconds is None or end_event._seconds is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return 1000 * (end_event._seconds - self._seconds)

    query = always(True)
    wait = synchronize = do_nothing


class Stream:
    cuda_stream = stream_id = 0
    device_type = 1  # CUDA's number among torch's types of device

    def __init__(self, device: Any = None, priority: int = 0, **_: Any) -> None:
        self.device = cuda_device("cuda" if device is None else device) or torch.device(device)
        self.device_index, self.priority = self.device.index, priority
        self._outer: list[Stream] = []

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def __enter__(self) -> Self:
        self._outer.append(_current_stream())
        _set_stream(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _set_stream(self._outer.pop())

    query, is_capturing = always(True), always(False)
    wait_event = wait_stream = synchronize = do_nothing
    priority_range = staticmethod(always((0, -1)))


class _ThisThread(threading.local):
    stream: Stream | None = None


_default_stream, _this_thread = Stream(), _ThisThread()


def _current_stream(device: Any = None) -> Stream:
    return _this_thread.stream or _default_stream


def _set_stream(stream: Stream) -> None:
    _this_thread.stream = stream


def _profile_the_cpu(init: Callable[..., None], *args: Any, **options: Any) -> None:
    options.pop("use_cuda", None)
    init(*args, **options | {"use_device": None, "use_cpu": True})


def install(undo: ExitStack) -> None:
    answers = {
        "Event": Event,
        "Stream": Stream,
        "current_stream": _current_stream,
        "default_stream": always(_default_stream),
        "set_stream": _set_stream,
        "stream": lambda stream: stream or nullcontext(),
        "synchronize": do_nothing,
        "is_current_stream_capturing": always(False),
    }
    for package in (torch.cuda, torch.accelerator):
        answer_for(undo, package, answers)
    for kind in (Event, Stream):
        undo.enter_context(replaced(torch, kind.__name__, kind))
    undo.enter_context(around(torch.Tensor, "record_stream", do_nothing))
    undo.enter_context(around(*SLEEP, do_nothing))
    undo.enter_context(around(torch.autograd.profiler.profile, "__init__", _profile_the_cpu))
    undo.enter_context(replaced(*COPY_STREAMS, None))

    # These only leave marks for NVIDIA's profilers.
    marks = ("range_push", "range_pop", "range_start", "range_end", "mark")
    answer_for(undo, torch.cuda.nvtx, dict.fromkeys(marks, always(0)))
    answer_for(undo, torch.cuda.profiler, dict.fromkeys(("start", "stop"), do_nothing))
