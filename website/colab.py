"""Copies of the lessons for Colab, which opens a notebook only from a repository on GitHub.

The workflow publishes the site to the branch gh-pages, so these copies are found there.
"""

import os
import re
import subprocess
from pathlib import Path

import nbformat
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell

from ampcourse.course.catalog import Lesson
from ampcourse.course.grading.planning import DEMO_TAG
from ampcourse.course.pages import MANUAL

SETTING = "AMPCOURSE_REPOSITORY"
_ON_GITHUB = re.compile(r"(?:.*[/@])?github\.com[:/]([\w.-]+/[\w.-]+?)(?:\.git)?/?")
# The plain package has no Jupyter among its requirements, so Colab's kernel stays as it is.
_INSTALL = """\
# This installs the course where it is missing, as on Colab. Anywhere else it does nothing.
import importlib.util

if importlib.util.find_spec("ampcourse") is None:
    %pip install --quiet git+https://github.com/{repository}"""
# Colab is reported to have an old torchao, beside which peft 0.19 to 0.21 refuse to make adapters.
_NEWER_PEFT = ' "peft>=0.22"'


def find_repository(checkout: Path) -> str | None:
    """Returns owner/name from the setting, or else from git's remote, without any password."""
    if address := os.environ.get(SETTING):
        if not (match := _ON_GITHUB.fullmatch(address.strip())):
            raise ValueError(f"{SETTING} must be the address of a repository on GitHub.")
        return match[1]
    try:
        command = ["git", "remote", "get-url", "origin"]
        remote = subprocess.run(command, cwd=checkout, capture_output=True, text=True).stdout
    except FileNotFoundError:
        return None
    return match[1] if (match := _ON_GITHUB.fullmatch(remote.strip())) else None


def link(repository: str, file_name: str) -> str:
    return f"https://colab.research.google.com/github/{repository}/blob/gh-pages/colab/{file_name}"


def notebook_for(lesson: Lesson, repository: str) -> NotebookNode:
    notebook = nbformat.read(lesson.notebook, as_version=4)
    for cell in notebook.cells:
        if cell.cell_type == "markdown":  # On Colab a notebook has no neighbours.
            source = re.sub(r"(?<=\]\()\w+\.ipynb", lambda m: link(repository, m[0]), cell.source)
            files = f"https://github.com/{repository}/blob/HEAD"
            source = source.replace(f"]({MANUAL}/", f"]({files}/docs/")
            cell.source = re.sub(r"(?<=\]\()(?=[\w-]+\.md)", f"{files}/notebooks/", source)
    install = _INSTALL.format(repository=repository)
    if any("from peft import" in cell.source for cell in notebook.cells):
        install += _NEWER_PEFT
    notebook.cells.insert(0, new_code_cell(install, id="install", metadata={"tags": [DEMO_TAG]}))
    return notebook
