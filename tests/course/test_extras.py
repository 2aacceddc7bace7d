"""The cells that use a real library or model. A lesson skips them unless the reader asks."""

import re
import subprocess
import sys

import nbformat
import pytest

from ampcourse.course.catalog import LESSONS

OFF, ON = "RUN_EXTRA = False", "RUN_EXTRA = True"


def cells_tagged(tag, lesson):
    cells = nbformat.read(lesson.solution, 4).cells if lesson.solution.exists() else []
    return [cell.source for cell in cells if tag in cell.metadata.get("tags", [])]


@pytest.mark.parametrize(
    "lesson", [each for each in LESSONS if cells_tagged("extra", each)], ids=lambda each: each.id
)
@pytest.mark.slow
def test_the_extras_run_after_the_set_up_alone(lesson, download, tmp_path):
    extras = cells_tagged("extra", lesson)
    assert all(OFF in cell and "assert " in cell for cell in extras)
    code = "\n".join(cells_tagged("setup", lesson) + extras).replace(OFF, ON)
    for model in set(re.findall(r'"(HuggingFaceTB/[\w.-]+)"', code)):
        download(model)
    (tmp_path / "extras.py").write_text(code, encoding="utf-8")
    command = [sys.executable, "-X", "utf8", "extras.py"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert run.returncode == 0, run.stderr
