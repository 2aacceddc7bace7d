"""Build the lessons, the manual and the reference into a folder of HTML, with no network."""

import argparse
import sys
import tempfile
from pathlib import Path

import nbformat
from sphinx.cmd.build import build_main

from ampcourse.course.catalog import LESSONS
from website import colab, output
from website.sources import HERE, ROOT, gather_sources


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("python bootstrap.py site", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "site")
    out = parser.parse_args(arguments).folder
    if out.exists() and any(out.iterdir()) and not output.is_our_site(out):
        parser.error(f"{out} holds other files. Name a new or empty folder.")
    try:
        repository = colab.find_repository(ROOT)
    except ValueError as error:
        parser.error(str(error))

    with tempfile.TemporaryDirectory() as scratch:
        sources, html = Path(scratch, "sources"), Path(scratch, "html")
        sources.mkdir()
        gather_sources(sources, repository)
        options = ["--fail-on-warning", "--quiet", "--doctree-dir", f"{scratch}/trees"]
        if status := build_main([*options, "--conf-dir", str(HERE), str(sources), str(html)]):
            return status
        if repository:
            (html / "colab").mkdir()
            for lesson in LESSONS:
                notebook = colab.notebook_for(lesson, repository)
                nbformat.write(notebook, html / "colab" / lesson.file_name)
        try:
            output.put_in_place(html, out)
        except FileExistsError as error:
            parser.error(f"{error} is not from an earlier build. Move it, or name another folder.")
    if not repository:
        print(f"There is no remote on GitHub and no {colab.SETTING}, so no links lead to Colab.")
    print(f"The site is in {out / 'index.html'}.")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
