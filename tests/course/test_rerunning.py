"""A reader goes back and runs a demonstration again. It has to show what it showed before."""

import subprocess
import sys

import pytest

from ampcourse.course.catalog import LESSONS

# After one pass in order, each cell runs again from the last to the first, with its assertions.
RUN_TWICE = """
import json, sys

def run(cells, namespace):
    for cell in cells:
        try:
            exec("".join(cell["source"]), namespace)
        except BaseException:
            print("This cell failed:", "".join(cell["source"]), sep="\\n", file=sys.stderr)
            raise

def main(notebook):
    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    demonstrations = [cell for cell in cells if "demo" in cell["metadata"].get("tags", [])]
    run(cells + demonstrations[::-1], {"__name__": "__main__"})

main(json.load(open(sys.argv[1], encoding="utf-8")))
"""


@pytest.mark.parametrize("lesson", LESSONS, ids=lambda lesson: lesson.id)
@pytest.mark.slow
def test_demonstrations_can_be_run_again_in_reverse(lesson, tmp_path, pytestconfig):
    if lesson.id != "02_naive_half" and not pytestconfig.getoption("--all-lessons"):
        pytest.skip("it would run the whole course twice more: add --all-lessons")
    command = [sys.executable, "-X", "utf8", "-c", RUN_TWICE, lesson.solution]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert run.returncode == 0, run.stderr
