"""The pages that lie beside the notebooks, and the links from one lesson to the others."""

import re

from ampcourse._install import bundled
from ampcourse.course.catalog import LESSONS, Lesson

CONTENTS, CHEAT_SHEET = "contents.md", "cheat-sheet.md"
PAGES = (CONTENTS, CHEAT_SHEET)
MANUAL = "manual"  # The folder in which a course folder has a copy of docs/


def link_to(lesson: Lesson) -> str:
    return f"[{lesson.number}. {lesson.title}]({lesson.file_name})"


def navigation(lesson: Lesson) -> str:
    position = LESSONS.index(lesson)
    links = [f"[Contents]({CONTENTS})", f"[Cheat sheet]({CHEAT_SHEET})"]
    links += [f"Previous: {link_to(other)}" for other in LESSONS[:position][-1:]]
    links += [f"Next: {link_to(other)}" for other in LESSONS[position + 1 :][:1]]
    return " · ".join(links)


def from_a_subfolder(markdown: str) -> str:
    """Make the links to lessons and pages go up one folder, for a notebook in solutions/."""
    return re.sub(r"\]\((?=[\w/-]+\.(?:ipynb|md)\))", "](../", markdown)


def make_pages() -> dict[str, str]:
    rows = [
        f"| {link_to(lesson)} | {len(lesson.exercises)} | {lesson.points} |" for lesson in LESSONS
    ]
    template = bundled("notebooks", "source", CONTENTS).read_text(encoding="utf-8")
    sheet = bundled("docs", CHEAT_SHEET).read_text(encoding="utf-8")
    return {
        CONTENTS: template.replace("| LESSONS |", "\n".join(rows)),
        # This copy is also read in a checkout and on the site, where the manual lies elsewhere.
        CHEAT_SHEET: re.sub(r"\[([^]]+)\]\([\w-]+\.md[^)]*\)", r"\1", sheet),
    }


def manual_pages() -> dict[str, bytes]:
    """The manual for a course folder. Links to files that only a checkout has become plain text."""
    pages = {}
    for path in bundled("docs").glob("*.md"):
        text = re.sub(r"\[([^]]+)\]\(\.\./(?!notebooks/)[^)]*\)", r"\1", path.read_text("utf-8"))
        pages[path.name] = text.replace("](../notebooks/", "](../").encode()
    return pages
