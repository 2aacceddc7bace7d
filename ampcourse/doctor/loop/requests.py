"""What a program asked for, to tell when torch or a framework has quietly given it something else.

Without a GPU, autocast("cuda") and GradScaler switch themselves off, Accelerate trains in fp32, and
Lightning changes fp16 to bf16. Such a run says nothing about the one that was meant.
"""

import sys
import traceback
from collections.abc import Callable, Collection
from contextlib import ExitStack
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.amp import GradScaler

from ampcourse._patching import around
from ampcourse._torch_internals import START_DRIVER, count_open_autocast_blocks
from ampcourse.tracing.measures import type_name
from ampcourse.tracing.sites import Line, users_line

USE_THE_STAND_IN = (
    "Use --emulate-gpu, or in Python emulate_gpu(cuda=True), to run it as a GPU would."
)
_MIXED = {
    **dict.fromkeys(("fp16", "16", "16-mixed"), torch.float16),
    **dict.fromkeys(("bf16", "bf16-mixed"), torch.bfloat16),
}
_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")


class _Autocast(NamedTuple):
    device: str
    dtype: torch.dtype
    has_named_dtype: bool
    is_granted: bool


class Requests:
    def __init__(self) -> None:
        self._made: WeakKeyDictionary[Any, _Autocast] = WeakKeyDictionary()
        self._entered: dict[_Autocast, str] = {}
        self._of_frameworks: dict[torch.dtype, str] = {}
        self._dropped_scaler = ""
        self.found_no_gpu = False
        self.autocast_line: Line | None = None  # Where the latest outermost block began

    def install(self, undo: ExitStack) -> None:
        undo.enter_context(around(torch.autocast, "__init__", self._make_autocast))
        undo.enter_context(around(torch.autocast, "__enter__", self._enter_autocast))
        undo.enter_context(around(GradScaler, "__init__", self._make_scaler))

    def listen_to_the_set_up(self, undo: ExitStack) -> None:
        """Watch how a whole script asks for a GPU."""
        for question in ("is_available", "device_count"):
            undo.enter_context(around(torch.cuda, question, self._ask_for_a_gpu))
        undo.enter_context(around(*START_DRIVER, self._start_driver))

    def _make_autocast(
        self,
        init: Callable[..., None],
        block: Any,
        device_type: str,
        dtype: torch.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        init(block, device_type, dtype, enabled, cache_enabled)
        if enabled and block.fast_dtype.itemsize == 2:
            device = device_type.partition(":")[0]
            is_granted = device != "cuda" or torch.cuda.is_available()
            self._made[block] = _Autocast(device, block.fast_dtype, dtype is not None, is_granted)

    def _enter_autocast(self, enter: Callable[[Any], Any], block: Any) -> Any:
        if (asked := self._made.get(block)) and asked not in self._entered:
            self._entered[asked] = f'autocast("{asked.device}") at {users_line()}'
        if not count_open_autocast_blocks():
            self.autocast_line = users_line()
        return enter(block)

    def _make_scaler(self, init: Callable[..., None], scaler: Any, *args: Any, **kw: Any) -> None:
        init(scaler, *args, **kw)
        is_wanted = kw.get("enabled", args[5] if len(args) > 5 else True)
        if is_wanted and not scaler.is_enabled():
            self._dropped_scaler = f"GradScaler at {users_line()}"

    def _ask_for_a_gpu(self, ask: Callable[[], Any]) -> Any:
        asker = sys._getframe(2)  # Past the replacement that calls us
        for frame, _ in traceback.walk_stack(asker):
            # Lightning overwrites the precision that it was given, so read it from the call.
            if _package(frame) in _LIGHTNING and frame.f_code.co_name == "__init__":
                precision = frame.f_locals.get("precision")
                if dtype := _MIXED.get(str(precision)):
                    self._of_frameworks[dtype] = f"Lightning's precision={precision!r}"
        answer = ask()
        self.found_no_gpu |= not answer and _package(asker) not in ("torch", "ampcourse")
        return answer

    def _start_driver(self, start: Callable[[], None]) -> None:
        self.found_no_gpu |= not torch.cuda.is_available()
        start()

    @property
    def has_fp16_autocast(self) -> bool:
        return any(asked.dtype == torch.float16 for asked in self._entered)

    def note_accelerate(self) -> None:
        """Note the precision that was asked of Accelerate, which Trainer uses too."""
        state = sys.modules.get("accelerate.state")
        if state and state.is_initialized():
            precision = state.AcceleratorState().mixed_precision
            if dtype := _MIXED.get(precision):
                self._of_frameworks[dtype] = f"Trainer's or Accelerate's {precision} setting"

    def replaced(self, ran: Collection[torch.dtype], devices: Collection[str]) -> list[str]:
        """Return a sentence for each request for 16 bits that was dropped.

        `ran` has the types in which operations ran, and `devices` those that the model is on.
        """
        has_cuda = torch.cuda.is_available()
        granted = {asked.dtype for asked in self._entered if asked.is_granted}
        applied = {asked.dtype for asked in self._entered if asked.device in devices}
        dropped = {
            dtype: who
            for dtype, who in self._of_frameworks.items()
            if dtype not in granted and not (has_cuda and dtype in ran)
        }
        for asked, who in self._entered.items():
            is_idle = asked.dtype not in ran
            if asked.dtype not in granted or (devices and asked.dtype not in applied and is_idle):
                dropped.setdefault(asked.dtype, who)
        # A scaler is meant for fp16, unless the program names another type.
        names_a_type = any(asked.has_named_dtype for asked in self._entered)
        if self._dropped_scaler and torch.float16 not in ran and not names_a_type:
            dropped.setdefault(torch.float16, self._dropped_scaler)

        narrow = [type_name(dtype) for dtype in ran if dtype.itemsize == 2]
        cure = USE_THE_STAND_IN
        if has_cuda:
            cure = f"The model is on {' and '.join(devices)}. Let it and autocast both use the GPU."
        return [
            f"{who} asks for {type_name(dtype)}, but "
            + (
                "it does not reach the model"
                if dtype in ran
                else f"it ran in {[*narrow, 'float32'][0]}"
            )
            + f". {cure}"
            for dtype, who in dropped.items()
        ]

    def unseen(self) -> list[str]:
        if self._dropped_scaler:
            return [f"Loss scaling: the {self._dropped_scaler} found no GPU. {USE_THE_STAND_IN}"]
        if self.found_no_gpu:
            return [f"The script's path for a GPU, which it asked for in vain. {USE_THE_STAND_IN}"]
        return []


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]
