"""`ampcourse doctor`: run a training script as it is, and stop it when enough has been seen."""

import inspect
import linecache
import math
import os
import re
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

import torch
from torch.utils.data import DataLoader
from typing_extensions import override

from ampcourse._patching import around, replaced
from ampcourse.doctor.api.stopping import Stopper
from ampcourse.doctor.cures.search import try_cures
from ampcourse.doctor.examination import Examination
from ampcourse.doctor.loop.listener import Listener
from ampcourse.doctor.loop.observer import Loop
from ampcourse.doctor.loop.requests import USE_THE_STAND_IN
from ampcourse.doctor.report import Report
from ampcourse.doctor.report.assembly import present_rank, write_report
from ampcourse.doctor.schedule import Schedule
from ampcourse.emulation.script import Script, run_script
from ampcourse.emulation.stand_in.refusals import NeedsGPUError
from ampcourse.tracing.sites import owner, running_frames

_USE_TORCHRUN = "For several ranks, use torchrun -m ampcourse doctor."
_TRAINING_CALL = re.compile(r"\.(backward|fit|train)\((?!False)")


class ScriptError(Exception):
    """The script did not get as far as one step."""


class _Supervisor(Listener):
    """Stops the script after its last step. An evaluation before the training is no such step."""

    def __init__(self, examination: Examination, steps: int, wait: float) -> None:
        self._examination, self._loop = examination, examination.loop
        self._last_step, self._wait = steps, wait
        self._deadline: float | None = None  # Until when an evaluation may run on unexamined
        self._has_seen_an_optimizer = False
        self._earlier_modules = set(sys.modules) - {"__main__"}
        self.stopper = Stopper()
        self.rank: int | None = None
        self.missed_training = ""  # Where it may have been, if this run does not come to an update

    def listen_for_processes(self, undo: ExitStack) -> None:
        undo.enter_context(around(BaseProcess, "start", self._start_process))
        undo.enter_context(around(subprocess.Popen, "__init__", self._run_command))
        undo.enter_context(around(os, "system", self._run_command))

    def _start_process(self, start: Callable[[BaseProcess], None], process: BaseProcess) -> None:
        if sys._getframe(2).f_globals["__name__"] != DataLoader.__module__:
            self._note_process(may_train=self._has_code_that_trains())
        start(process)

    def _run_command(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # Libraries start programs for their own ends, such as git or a compiler.
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(2)))
        caller = next(frame for frame in frames if frame.f_globals is not vars(subprocess))
        is_the_users = owner(caller.f_code.co_filename) == "user"
        command = [each for each in (*args, kwargs.get("args")) if type(each) in (str, list, tuple)]
        if is_the_users and re.search(r"\.py\b|python|torchrun", str(command[:1])):
            self._note_process(may_train=True)
        return run(*args, **kwargs)

    def _note_process(self, *, may_train: bool) -> None:
        self._examination.on_unseen(f"The processes that the script started. {_USE_TORCHRUN}")
        if may_train:
            self.missed_training = "It may be in a process that the script started."

    @override
    def on_unseen(self, sentence: str) -> None:
        if not self._loop.is_own_thread() and self._has_code_that_trains():
            self.missed_training = "It may be in another thread."

    @override
    def on_new_model(self) -> None:
        self.rank = present_rank()

    @override
    def on_new_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._has_seen_an_optimizer and not self._loop.has_trained and self._loop.step:
            self._loop.end_step()
            self._examination.count_all_so_far_as_one_step()
            self._loop.step = 0
        self._has_seen_an_optimizer = True

    @override
    @contextmanager
    def around_backward(self, loss: torch.Tensor | None) -> Iterator[None]:
        if not self._loop.has_trained and self._loop.step > 1:  # It trains without an optimizer.
            self._examination.count_all_so_far_as_one_step()
            self._loop.step = 1
        yield

    @override
    def on_step_complete(self) -> None:
        # All ranks get here together. Later, one may be validating while the others wait for it.
        if self.rank is not None and not self._loop.backward_threads:
            self.between_steps()

    @override
    def between_steps(self) -> None:
        if self._loop.step < self._last_step:
            return
        if self._loop.has_trained or self._loop.has_optimizer:
            self.stopper.stop()
        if self._deadline is None:
            if not self._has_code_that_trains():
                self.stopper.stop()
            self._deadline = time.monotonic() + self._wait
        if time.monotonic() >= self._deadline:
            self.missed_training = (
                f"The script has code that trains, but had not come to it after {self._wait:g} "
                "more seconds of inference. Use --wait to give it longer."
            )
            self.stopper.stop()

    def _has_code_that_trains(self) -> bool:
        """Whether the script has code that trains.

        Reads the user's files that the script has loaded, and the running library functions.
        """
        loaded = [m for name, m in list(sys.modules.items()) if name not in self._earlier_modules]
        files = {vars(module).get("__file__") for module in loaded if type(module) is ModuleType}
        own = [file for file in files if isinstance(file, str) and owner(file) == "user"]
        texts = ["".join(linecache.getlines(file)) for file in own]
        for frame, _, _ in running_frames():
            if owner(frame.f_code.co_filename) == "library":
                with suppress(OSError):
                    texts.append(inspect.getsource(frame.f_code))
        return any(map(_TRAINING_CALL.search, texts))


def examine_script(
    script: Script,
    arguments: Sequence[str],
    *,
    steps: int,
    every: int = 1,
    wait: float = math.inf,
) -> Report:
    """Run a script under the doctor, and return the report.

    `wait` is how many seconds an evaluation may run on, unexamined, before the training.
    """
    loop = Loop(finds_models=True)
    examination = Examination(loop, Schedule(every, last_step=steps))
    supervisor = _Supervisor(examination, steps, wait)
    loop.listeners.append(supervisor)
    error: BaseException | None = None
    with ExitStack() as undo:
        for stream in ("stdout", "stderr"):  # A script may send its own output to a log.
            undo.enter_context(replaced(sys, stream, getattr(sys, stream)))
        supervisor.listen_for_processes(undo)
        undo.enter_context(examination)
        examination.run.requests.listen_to_the_set_up(undo)
        with supervisor.stopper:
            error = run_script(script, arguments, with_message=False)
        examination.end_last_step(None if supervisor.stopper.has_stopped else error)

    if not (examination.has_seen_the_model or examination.findings):
        raise ScriptError(_why_no_model(script, error, examination.run.requests.found_no_gpu))
    cures = []
    if examination.failed_calls.patients:
        print("ampcourse: trying which layers need fp32. Ctrl-C skips this.", file=sys.stderr)
        with suppress(KeyboardInterrupt):
            cures = try_cures(examination)
    report = write_report(examination, cures, supervisor.rank)
    if loop.updates or examination.steps_skipped:
        return report
    coverage = replace(report.coverage, missed_training=supervisor.missed_training)
    return replace(report, coverage=coverage)


def _why_no_model(script: Script, error: BaseException | None, found_no_gpu: bool) -> str:
    how = f"ended with {error!r}" if error else "ended"
    text = f"{script} {how} before it called a model with parameters."
    if isinstance(error, NeedsGPUError):
        return f"{script} cannot be examined without a GPU. {error}"
    if error:
        return f"{text} It asked for a GPU. {USE_THE_STAND_IN}" if found_no_gpu else text
    return f"{text} The doctor sees only the main thread of this process. {_USE_TORCHRUN}"
