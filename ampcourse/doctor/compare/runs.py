"""Run the variants of a script, each in a fresh process."""

import os
import pickle
import random
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from ampcourse.doctor.compare.arithmetic import AsWritten, InFloat32
from ampcourse.doctor.compare.judging import judge
from ampcourse.doctor.compare.recorder import ON_SEVERAL_RANKS, Recorder
from ampcourse.doctor.compare.recording import Recording, Runs
from ampcourse.doctor.loop.observer import Loop
from ampcourse.doctor.report.comparison import Comparison
from ampcourse.emulation.script import Script, run_script
from ampcourse.emulation.switch import emulate_gpu


@dataclass(frozen=True)
class Job:
    script: Script
    arguments: Sequence[str]
    steps: int
    gpu: str | None
    leader: Recording | None = None  # The run as written, for the runs in fp32
    digits_of: torch.dtype | None = None  # For the control


def compare_script(
    script: Script, arguments: Sequence[str], *, steps: int, gpu: str | None
) -> Comparison:
    """Run a training script as written and in fp32, and say what parted first.

    Args:
        script: The file or module, which runs up to four times in the present working folder.
        arguments: Its command line.
        steps: Each run stops after this many. A skipped step counts.
        gpu: The GPU that the stand-in device answers as, or None for no stand-in.
    """
    if steps < 1:
        raise ValueError(f"steps is {steps}. Use 1 or more.")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        return Comparison(obstacle=f"The script {ON_SEVERAL_RANKS}.")
    return compare_runs(Job(script, arguments, steps, gpu), _in_fresh_process)


def compare_runs(job: Job, run: Callable[[Job], Recording]) -> Comparison:
    """`run` records one variant."""
    written = run(job)
    if not written.steps:
        reason = written.failure or "made no training step in its own process"
        return Comparison(obstacle=f"The script {reason}.")
    leader = Recording(steps=[replace(step, stored={}) for step in written.steps])
    job = replace(job, steps=len(written.steps))
    wide = run(replace(job, leader=leader))
    if not wide.steps:
        return Comparison(obstacle=f"The float32 run {wide.failure or 'made no step'}.")
    coarsest = torch.float16 if wide.types == {torch.float16} else torch.bfloat16
    control = run(replace(job, leader=leader, digits_of=coarsest))
    # The repeat comes last, so that it meets whatever changed during any of the others, and so
    # that the files which are left come from the script's own arithmetic.
    return judge(Runs(written, wide, control), repeat=run(job))


def _in_fresh_process(job: Job) -> Recording:
    # TF32 has the digits of fp16, and would be no reference. No switch in the script beats this.
    without_tf32 = {"NVIDIA_TF32_OVERRIDE": "0"} if job.leader else {}
    with TemporaryDirectory() as folder:
        file = Path(folder, "job.pickle")
        file.write_bytes(pickle.dumps(job))
        status = subprocess.call(
            [sys.executable, "-m", __package__, str(file)],
            env={"PYTHONHASHSEED": "0", **os.environ, **without_tf32},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        answer = None if status else pickle.loads(file.read_bytes())
    if isinstance(answer, Recording):
        return answer
    return Recording(failure=f"ended abruptly, with exit status {status}")


def record_and_exit(file: Path) -> None:
    """It exits at once, so that no run in fp32 goes on to write over the script's results."""

    def stop(recording: Recording) -> None:
        file.write_bytes(pickle.dumps(recording))
        os._exit(0)

    stop(record(pickle.loads(file.read_bytes()), stop))


def record(job: Job, stop: Callable[[Recording], None]) -> Recording:
    """Run the script in this process. `stop` is called after the last step, and must not return."""
    loop = Loop(finds_models=True)
    recorder = Recorder(loop, job.steps, job.leader, stop)
    loop.listeners.append(recorder)
    with ExitStack() as undo:
        if job.gpu:
            undo.enter_context(emulate_gpu(cuda=True, gpu=job.gpu))
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        if job.leader:
            InFloat32(recorder.recording.types, job.digits_of).install(undo)
        else:
            undo.enter_context(AsWritten())
        loop.install(undo)
        if error := run_script(job.script, job.arguments):
            recorder.recording.failure = f"ended with {error!r}"
        else:
            loop.end_step()
    return recorder.recording
