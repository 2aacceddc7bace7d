"""The parts of the site's build, and its copies of the lessons for Colab."""

import json
import re
import subprocess
from contextlib import nullcontext
from zipfile import ZipFile

import pytest
from IPython.core.inputtransformer2 import TransformerManager

from ampcourse.course.catalog import LESSONS, find_lesson
from tests.course.hand_ins import write
from website import colab, downloads, output

pytest.importorskip("myst_nb")
from website import __main__ as building
from website import sources
from website.extensions.formulas import parts_of
from website.lessons import code, pictures, prose

REPOSITORY = "someone/their-course"


def test_a_dead_link_fails_the_build_and_other_files_are_never_replaced(tmp_path, monkeypatch):
    def one_page(folder, repository):
        (folder / "index.md").write_text("# Title\n\n[Gone](gone.md)")

    monkeypatch.setattr(building, "gather_sources", one_page)
    assert building.main([str(tmp_path / "site")]) == 1
    (tmp_path / "mine.txt").touch()
    with pytest.raises(SystemExit):
        building.main([str(tmp_path)])
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != output.LISTING)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_a_new_build_removes_only_what_the_last_one_wrote(tmp_path):
    site, mine = (
        tmp_path / "site",
        {".git/HEAD": b"ref", "CNAME": b"mine", "docs/mine.pdf": b"mine"},
    )
    first = {"index.html": b"1", "docs/old.html": b"1", "gone/old.html": b"1"}
    output.put_in_place(write(tmp_path / "first", first), site)
    output.put_in_place(write(tmp_path / "second", {"index.html": b"2"}), write(site, mine))
    assert files_in(site) == mine | {"index.html": b"2"}
    assert not (site / "gone").exists()
    with pytest.raises(FileExistsError, match="CNAME"):
        output.put_in_place(write(tmp_path / "third", {"index.html": b"3", "CNAME": b"3"}), site)
    assert files_in(site) == mine | {"index.html": b"2"}


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_site_without_a_listing_loses_no_file(is_ours, tmp_path, monkeypatch):
    page = "notebooks/01_floats.html" if is_ours else "thesis.html"
    before = dict.fromkeys([".buildinfo", ".git/HEAD", "index.html", page], b"earlier")
    monkeypatch.setattr(
        building, "gather_sources", lambda folder, _: (folder / "index.md").write_text("# Title")
    )
    with nullcontext() if is_ours else pytest.raises(SystemExit):
        assert building.main([str(write(tmp_path, before))]) == 0
    unchanged = {name for name in before if (tmp_path / name).read_bytes() == before[name]}
    assert unchanged == ({".git/HEAD", page} if is_ours else set(before))


@pytest.mark.parametrize(
    ("remote", "expected"),
    [
        (f"https://name:secret@github.com/{REPOSITORY}.git", REPOSITORY),
        (f"ssh://git@github.com/{REPOSITORY}", REPOSITORY),
        (f"https://notgithub.com/{REPOSITORY}", None),
        (None, None),
    ],
)
def test_the_address_comes_from_the_remote_and_is_never_invented(
    remote, expected, tmp_path, monkeypatch
):
    monkeypatch.delenv(colab.SETTING, raising=False)
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    if remote:
        subprocess.run(["git", "-C", tmp_path, "remote", "add", "origin", remote], check=True)
    assert colab.find_repository(tmp_path) == expected


@pytest.mark.parametrize("is_installed", [True, False])
def test_the_first_cell_installs_only_what_is_missing(is_installed, monkeypatch):
    class Shell:
        def run_line_magic(self, *call):
            calls.append(" ".join(call))

    calls, notebook = [], colab.notebook_for(find_lesson("1"), REPOSITORY)
    first = TransformerManager().transform_cell(notebook.cells[0].source)
    with monkeypatch.context() as patch:
        patch.setattr("importlib.util.find_spec", lambda name: is_installed or None)
        exec(first, {"get_ipython": Shell})
    install = f"pip install --quiet git+https://github.com/{REPOSITORY}"
    assert calls == [install] * (not is_installed)
    assert not re.search(r"\]\((?!https?:)[\w-]+\.(md|ipynb)", json.dumps(notebook))


def test_colab_gets_a_newer_peft_only_for_a_lesson_that_uses_it():
    first_cells = {each.number: colab.notebook_for(each, REPOSITORY).cells[0] for each in LESSONS}
    assert [number for number, cell in first_cells.items() if "peft>=" in cell.source] == [16]


@pytest.mark.parametrize("repository", [REPOSITORY, None])
def test_the_first_pages_offer_a_download_and_name_only_a_known_repository(repository):
    for text in sources.own_pages(repository).values():
        assert "ampcourse.zip>`" in text and "python bootstrap.py start" in text
        assert (f"git clone https://github.com/{REPOSITORY}" in text) == bool(repository)
        assert ("github" in text) == ("Colab" in text) == bool(repository)


def test_the_archive_leaves_out_caches_and_a_teachers_own_files(tmp_path):
    lessons = [f"notebooks/{at}{each.file_name}" for each in LESSONS for at in ("", "solutions/")]
    public = [*lessons, "bootstrap.py", "ampcourse/plots/bits.js"]
    private = ["ampcourse/__pycache__/a.pyc", "ampcourse/.env", "notebooks/kim.ipynb", "marks.csv"]
    checkout = write(tmp_path / "checkout", dict.fromkeys(public + private, b""))
    downloads.write(checkout, tmp_path / "out")
    with ZipFile(tmp_path / "out" / downloads.ARCHIVE) as archive:
        assert set(archive.namelist()) == {f"ampcourse/{name}" for name in public}


@pytest.mark.parametrize(
    ("source", "parts"),
    [
        (
            "import a\n\nx = 1\n# Why\nplots.bars(\n  x\n)",
            ("import a", "x = 1", "# Why\nplots.bars(\n  x\n)"),
        ),
        ("x = 1\nimport a\nprint(x)", ("", "x = 1\nimport a\nprint(x)", "")),
        ("# Examine it here.", ("", "", "")),
    ],
)
def test_imports_and_drawing_are_told_from_the_subject(source, parts):
    assert code.parts_of(source) == parts


def test_a_picture_is_described_by_its_call():
    call = 'plots.lines({"a": x, "b": y}, f"Error in {name}", xlabel="step", ylabel="error")'
    described = "A line chart: Error in …. The axes are step and error. Its labels are: a; b."
    assert pictures.image_options(call) == {"alt": described, "classes": "picture chart"}
    assert pictures.image_options("plots.heatmaps(x)")["classes"] == "picture"


def test_a_page_keeps_the_text_but_not_what_only_a_notebook_can_do():
    text = "Run it with Shift+Enter. No GPU. **Predict:** why?\n\n"
    text += "```\na\n\nb\n```\n\nRun the `check` cell."
    assert prose.paragraphs(text) == ["No GPU.", "**Predict:** why?", "```\na\n\nb\n```"]


def test_a_formula_breaks_only_outside_its_brackets():
    parts = ["y ", r"= \frac{a \cdot b}{c} ", r"\times (d \cdot e) \qquad ", "z"]
    assert parts_of("".join(parts)) == parts
