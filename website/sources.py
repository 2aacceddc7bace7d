"""Gather all that Sphinx reads into one folder."""

import re
import shutil
from pathlib import Path

import nbformat
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ampcourse import plots
from ampcourse.course.catalog import LESSONS, find_lesson
from website import colab, downloads, reference
from website.lessons.page import page_for

HERE = Path(__file__).parent
ROOT = HERE.parent
# They keep their places, so that the links that work in a checkout work here too.
_COPIED = """
    README.md CONTRIBUTING.md CHANGELOG.md LICENSE
    docs/*.* notebooks/*.md examples/*.py configs/*.yml data/*.md data/LICENSE-*
"""
_SECOND_PART = LESSONS.index(find_lesson("13_language_model"))
PARTS = {
    "Part 1: Why 16 bits break": LESSONS[:_SECOND_PART],
    "Part 2: Language models": LESSONS[_SECOND_PART:],
}


def gather_sources(folder: Path, repository: str | None) -> None:
    for path in (path for pattern in _COPIED.split() for path in ROOT.glob(pattern)):
        (folder / path.relative_to(ROOT)).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, folder / path.relative_to(ROOT))
    # The course folder's copy of the cheat sheet is linked to, and the manual's is listed.
    copy = folder / "notebooks" / "cheat-sheet.md"
    copy.write_bytes(b"---\norphan: true\nnosearch: true\n---\n" + copy.read_bytes())
    downloads.write(ROOT, folder / downloads.FOLDER)

    (folder / "reference").mkdir()
    for name, text in reference.pages().items():
        (folder / "reference" / f"{name}.rst").write_text(text, encoding="utf-8")
    for name, text in own_pages(repository).items():
        (folder / name).write_text(text, encoding="utf-8")
    for lesson in LESSONS:
        how_to_run = _template("run-a-lesson.md", repository, lesson=lesson)
        nbformat.write(page_for(lesson, how_to_run), folder / "notebooks" / lesson.file_name)


def own_pages(repository: str | None) -> dict[str, str]:
    """The pages that only the site has, by their file names."""
    explorer = plots.explore_bits()._repr_html_()
    return {
        "index.md": _template("index.md", repository, explorer=explorer, sidebar=_sidebar()),
        "start.md": _template("start.md", repository),
    }


def _template(name: str, repository: str | None, **values: object) -> str:
    pages = Environment(
        loader=FileSystemLoader(HERE / "pages"), undefined=StrictUndefined, trim_blocks=True
    )
    return pages.get_template(name).render(
        values,
        repository=repository,
        colab=lambda lesson: repository and colab.link(repository, lesson.file_name),
        archive=f"/{downloads.FOLDER}/{downloads.ARCHIVE}",
        notebook=lambda lesson: f"/{downloads.FOLDER}/{lesson.file_name}",
        lessons=LESSONS,
        parts=PARTS,
    )


def _sidebar() -> dict[str, list[str]]:
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    manual = re.findall(r"^\| \[.*?\]\((docs/\S+)\.md\)", readme, re.MULTILINE)
    first = ["start", "Lessons and points <notebooks/contents>", "docs/errors", "docs/cheat-sheet"]
    return {
        "Start here": first,
        **{title: [f"notebooks/{each.id}" for each in part] for title, part in PARTS.items()},
        "Manual": [page for page in dict.fromkeys(manual) if page not in first],
        "Reference": [f"reference/{name}" for name in reference.pages()],
        "Project": ["Overview and limits <README>", "CONTRIBUTING", "CHANGELOG", "data/README"],
    }
