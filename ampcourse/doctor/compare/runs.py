"""Run the variants of a script, each in a fresh process."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from ampcourse.doctor.compare.compiled import compare_compiled
from ampcourse.doctor.compare.jobs import Job, record
from ampcourse.doctor.compare.judging import judge
from ampcourse.doctor.compare.recorder import ON_SEVERAL_RANKS
from ampcourse.doctor.compare.recording import Recording, Runs
from ampcourse.doctor.report.comparison import Comparison
from ampcourse.emulation.script import Script


def compare_script(
    script: Script, arguments: Sequence[str], *, steps: int, gpu: str | None
) -> Comparison:
    """Run a training script as written and in fp32, and say what parted first.

    Args:
        script: The file or module, which runs several times in the present working folder.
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
    has_fp16s_digits = wide.types == {torch.float16} or (written.tf32 and not wide.types)
    coarsest = torch.float16 if has_fp16s_digits else torch.bfloat16
    control = run(replace(job, leader=leader, digits_of=coarsest))
    # The repeat follows them, so that it meets whatever changed during any of them, and so
    # that the files which are left come from the script's own arithmetic.
    runs = Runs(written, wide, control)
    comparison = judge(runs, repeat=run(job))
    if not written.compiles:
        return comparison
    return replace(comparison, compiled=compare_compiled(job, run, runs, comparison.steps))


def _in_fresh_process(job: Job) -> Recording:
    with TemporaryDirectory() as folder:
        file = Path(folder, "job.pickle")
        file.write_bytes(pickle.dumps(job))
        status = subprocess.call(
            [sys.executable, "-m", __package__, str(file)],
            env={"PYTHONHASHSEED": "0", **os.environ},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        answer = None if status else pickle.loads(file.read_bytes())
    if isinstance(answer, Recording):
        return answer
    return Recording(failure=f"ended abruptly, with exit status {status}")


def record_and_exit(file: Path) -> None:
    """Record the job in this file, and write the recording back into it.

    The process exits at once, so that no run in fp32 writes over the script's results.
    """

    def stop(recording: Recording) -> None:
        file.write_bytes(pickle.dumps(recording))
        os._exit(0)

    stop(record(pickle.loads(file.read_bytes()), stop))
