"""Score `ampcourse doctor` on whole scripts. tests/doctor/scripts/README.md has their format.

python benchmarks/doctor_scripts.py [--pin] [SCRIPT ...]

With --pin it records each script's outcome for the tests, and does not score.
"""

import argparse
import ast
import io
import json
import multiprocessing
import sys
from collections.abc import Iterable, Iterator
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest import mock

import torch

import ampcourse
from ampcourse.doctor.api import script as command
from ampcourse.doctor.report import Finding

FOLDER = Path(__file__).resolve().parents[1] / "tests" / "doctor" / "scripts"
PINS = FOLDER / "outcomes.json"
STEPS = 30
# Importing these takes longer than most of the scripts do.
_LIBRARIES = [
    *("transformers.trainer", "transformers.modeling_layers", "transformers.masking_utils"),
    *("peft", "lightning", "timm", "diffusers.models.unets", "diffusers.models.autoencoders"),
    "ampcourse.doctor.api.script",
]


class Job(NamedTuple):
    script: Path
    steps: int = STEPS
    arguments: tuple[str, ...] = ()


def first_finding(job: Job) -> Finding | str | None:
    """A text says why the script could not be examined, which is a miss."""
    torch.set_num_threads(1)
    ampcourse.emulate_gpu(cuda=True).start()
    quiet = io.StringIO()
    with (
        TemporaryDirectory() as folder,
        chdir(folder),
        redirect_stdout(quiet),
        redirect_stderr(quiet),
        mock.patch.object(command, "try_cures", return_value=[]),  # Plans are not scored.
    ):
        try:
            report = command.examine_script(job.script, job.arguments, steps=job.steps)
        except command.ScriptError as error:
            return str(error)
    return report.findings[0] if report.findings else report.error or None


def first_findings(
    jobs: Iterable[Job], processes: int | None = None
) -> Iterator[Finding | str | None]:
    """A framework keeps its settings for the whole process, so each run gets a new one."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_LIBRARIES)
    with context.Pool(processes, maxtasksperchild=1) as pool:
        yield from pool.imap(first_finding, jobs)


def outcome_of(finding: Finding | str | None) -> str:
    if not isinstance(finding, Finding):
        return finding or "no finding"
    line = finding.location.rpartition(":")[2] if FOLDER.name in finding.location else "-"
    return f"{finding.cause}, {finding.phase}, line {line}, {finding.module or '-'}"


def pin(scripts: list[Path]) -> None:
    """Records the outcome of a whole run, and a smaller number of steps that shows it too."""
    pins = json.loads(PINS.read_text(encoding="utf-8"))
    for script, finding in zip(scripts, list(first_findings(map(Job, scripts))), strict=True):
        steps = finding.step if isinstance(finding, Finding) else 2
        while outcome_of(*first_findings([Job(script, steps)])) != outcome_of(finding):
            if steps == STEPS:
                raise RuntimeError(f"{script.name} has another outcome in each run.")
            steps = min(2 * steps, STEPS)
        pins[script.stem] = [steps, outcome_of(finding)]
    lines = (f"{json.dumps(name)}: {json.dumps(pins[name])}" for name in sorted(pins))
    PINS.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def culprit_lines(source: str) -> set[int]:
    marked = {n for n, line in enumerate(source.splitlines(), 1) if "# culprit" in line}
    statements = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
    spans = [set(range(s.lineno, s.end_lineno + 1)) for s in statements if not hasattr(s, "body")]
    return marked.union(*(span for span in spans if span & marked))


def is_right(script: Path, finding: Finding | str | None) -> bool:
    if isinstance(finding, str):
        return False
    source = script.read_text(encoding="utf-8")
    label = next(node for node in ast.parse(source).body if isinstance(node, ast.Assign))
    expected = ast.literal_eval(label.value)
    if finding is None or finding.cause not in expected["cause"].split(" or "):
        return finding is None and expected["cause"] == "healthy"
    own, _, number = finding.location.partition(f"{script.name}:")
    place = [finding.module, finding.op, finding.library_location, "" if number else own]
    place.append(finding.evidence.partition("It is first used in ")[2])  # Of a bad input
    is_named = any(words in " ".join(place) for words in expected["where"])
    return is_named or int(number or 0) in culprit_lines(source)


def score(scripts: list[Path]) -> int:
    jobs = [Job(script, STEPS, arguments) for script in scripts for arguments in ((), ("--fixed",))]
    findings = first_findings(jobs)
    right = false_alarms = 0
    for script in scripts:
        broken, fixed = next(findings), next(findings)
        right += is_right(script, broken)
        false_alarms += isinstance(fixed, Finding)
        if fixed or not is_right(script, broken):
            print(f"{script.name}: {broken}\nWith --fixed: {fixed}", flush=True)
    print(f"Right cause and place: {right} of {len(scripts)}. Fixed runs flagged: {false_alarms}.")
    return 0 if right >= 0.9 * len(scripts) and not false_alarms else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("scripts", nargs="*", type=Path, default=sorted(FOLDER.glob("*.py")))
    parser.add_argument("--pin", action="store_true")
    options = parser.parse_args()
    sys.exit((pin if options.pin else score)([script.resolve() for script in options.scripts]))
