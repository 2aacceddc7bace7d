"""Score `ampcourse doctor` on whole scripts. tests/doctor/scripts/README.md has their format.

pip install timm diffusers torchmetrics
python benchmarks/doctor_scripts.py [SCRIPT ...]
"""

import ast
import io
import multiprocessing
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

import ampcourse
from ampcourse.doctor.api.script import ScriptError, examine_script
from ampcourse.doctor.report import Finding

FOLDER = Path(__file__).resolve().parents[1] / "tests" / "doctor" / "scripts"


def first_finding(job: tuple[Path, list[str]]) -> Finding | str | None:
    """A text says why the script could not be examined, which is a miss."""
    torch.set_num_threads(1)
    ampcourse.emulate_gpu(cuda=True).start()
    quiet = io.StringIO()
    with (
        TemporaryDirectory() as folder,
        chdir(folder),
        redirect_stdout(quiet),
        redirect_stderr(quiet),
    ):
        try:
            return next(iter(examine_script(*job, steps=30).findings), None)
        except ScriptError as error:
            return str(error)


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


def main(scripts: list[Path]) -> int:
    # A framework keeps its settings for the whole process, so each run gets a new one.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformers", "peft", "lightning", "timm"])
    jobs = [(script, arguments) for script in scripts for arguments in ([], ["--fixed"])]
    right = false_alarms = 0
    with context.Pool(maxtasksperchild=1) as pool:
        findings = pool.imap(first_finding, jobs)
        for script in scripts:
            broken, fixed = next(findings), next(findings)
            right += is_right(script, broken)
            false_alarms += isinstance(fixed, Finding)
            if fixed or not is_right(script, broken):
                print(f"{script.name}: {broken}\nWith --fixed: {fixed}", flush=True)
    print(f"Right cause and place: {right} of {len(scripts)}. Fixed runs flagged: {false_alarms}.")
    return 0 if right >= 0.9 * len(scripts) and not false_alarms else 1


if __name__ == "__main__":
    sys.exit(main([Path(name).resolve() for name in sys.argv[1:]] or sorted(FOLDER.glob("*.py"))))
