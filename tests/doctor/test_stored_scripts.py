"""The doctor's first finding on each script in scripts/ is the one that has been pinned."""

import json
import sys

import pytest

from benchmarks.doctor_scripts import FOLDER, PINS, Job, first_findings, outcome_of

PINNED = json.loads(PINS.read_text(encoding="utf-8"))
PARTS = 50  # Workers take the files with the most tests first, and this one must not come last.


def test_each_script_is_pinned():
    assert set(PINNED) == {script.stem for script in FOLDER.glob("*.py")}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs a fork server")
@pytest.mark.parametrize("part", range(PARTS))
def test_the_outcomes_are_the_pinned_ones(part):
    names = sorted(PINNED)[part::PARTS]
    findings = first_findings([Job(FOLDER / f"{n}.py", PINNED[n][0]) for n in names], processes=1)
    outcomes = dict(zip(names, map(outcome_of, findings), strict=True))
    assert outcomes == {name: PINNED[name][1] for name in names}
