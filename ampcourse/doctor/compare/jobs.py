"""Run one variant of a script in this process, and record it."""

import random
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch

from ampcourse._torch_internals import COMPILED_RANDOM_AS_EAGER
from ampcourse.doctor.compare.arithmetic import AsWritten, InFloat32
from ampcourse.doctor.compare.passes import PassRecorder
from ampcourse.doctor.compare.recorder import Recorder
from ampcourse.doctor.compare.recording import Recording
from ampcourse.doctor.compare.thresholds import LIMITS
from ampcourse.doctor.loop.observer import Loop
from ampcourse.emulation.script import Script, run_script
from ampcourse.emulation.stand_in.compiling import trace_compiled_code
from ampcourse.emulation.switch import emulate_gpu

Setting = tuple[str, str, Any]  # A module of torch's settings, a name in it, and a value
Stop = Callable[[Recording], None]


class CompilerTrial(NamedTuple):
    """A run of a few backward passes with nothing in the compiler's way."""

    passes: int
    is_compiled: bool
    settings: tuple[Setting, ...] = ()
    has_probes: bool = False


@dataclass(frozen=True)
class Job:
    script: Script
    arguments: Sequence[str]
    steps: int
    gpu: str | None
    leader: Recording | None = None  # The run as written, for the runs in fp32
    digits_of: torch.dtype | None = None  # For the control
    trial: CompilerTrial | None = None


def record(job: Job, stop: Stop) -> Recording:
    """Run a job and record it. `stop` is called after the last step, and must not return."""
    loop, recording = Loop(finds_models=True), Recording()
    with ExitStack() as undo:
        if job.gpu:
            undo.enter_context(emulate_gpu(cuda=True, gpu=job.gpu))
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        if job.trial:
            passes = PassRecorder(loop, recording, job.trial.passes, partial(stop, recording))
            loop.listeners.append(passes)
            if job.trial.has_probes:
                passes.probe_outputs(undo)
            _set_up_the_compiler(job.trial, undo, is_on_the_stand_in=bool(job.gpu))
            loop.install_beside_the_compiler(undo)
        else:
            loop.listeners.append(Recorder(loop, recording, job.steps, job.leader, stop))
            loop.listeners.append(
                PassRecorder(loop, recording, LIMITS.compiled_passes, lambda: None)
            )
            if job.leader:
                InFloat32(recording.types, job.digits_of).install(undo)
            else:
                undo.enter_context(AsWritten(recording.tf32))
            loop.install(undo)
        if error := run_script(job.script, job.arguments):
            recording.failure = f"ended with {error!r}"
        else:
            loop.end_step()
    return recording


def _set_up_the_compiler(
    trial: CompilerTrial, undo: ExitStack, *, is_on_the_stand_in: bool
) -> None:
    if not trial.is_compiled:
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        return
    if is_on_the_stand_in:
        trace_compiled_code(undo)
    for module, name, value in (COMPILED_RANDOM_AS_EAGER, *trial.settings):
        undo.enter_context(import_module(module).patch(name, value))
