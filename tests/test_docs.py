"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import ampcourse
from ampcourse import course

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in examples(page):
        exec(compile(example, str(page), "exec"), namespace)
    assert "torch" in namespace


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_cheat_sheet_has_the_formats_right():
    text = (ROOT / "docs" / "cheat-sheet.md").read_text(encoding="utf-8").replace(",", "")
    rows = re.findall(r"^\| (\w+) \| (\d\S*) \| (\S+) \| (\S+) \| (\d+) \|$", text, re.M)
    assert len(rows) == 5
    for name, *figures in rows:
        format = ampcourse.float_format(name)
        right = [format.max, format.smallest_subnormal, format.eps, 2 / format.eps]
        assert list(map(float, figures)) == pytest.approx(right, rel=0.03, abs=0)


def test_every_public_name_is_in_the_manual():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    modules = (ampcourse, ampcourse.amp, ampcourse.data, ampcourse.models, ampcourse.plots, course)
    names = [name for module in modules for name in module.__all__]
    assert [name for name in names if not re.search(rf"\b{name}\b", text)] == []
