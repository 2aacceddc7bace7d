"""A learner's course folder. Nothing here ever replaces a file without keeping it."""

import hashlib
import json
import os
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from ampcourse._files import replacing
from ampcourse._install import bundled, command
from ampcourse.course.catalog import LESSONS, Lesson
from ampcourse.course.editions import UnknownCellsError, has_todays_text, own_cells, with_answers
from ampcourse.course.pages import MANUAL, PAGES, manual_pages

DEFAULT_FOLDER = "my-course"
STATE_FOLDER = ".ampcourse"
# `solution` and `reset` fill these. The notebooks there are named like the lessons.
NOT_THE_LEARNERS_WORK = ("solutions", "backups")
_HINTS = "hints.json"
_EDITIONS = "editions.json"  # For each file, a digest of the version that it is a copy of


class NoCourseFolderError(ValueError):
    """A command that works on the learner's notebooks was run somewhere else."""


def find_course_folder() -> Path | None:
    """The current folder if it is a course folder, or the default one inside it."""
    if Path("..", STATE_FOLDER).is_dir() and Path.cwd().name in NOT_THE_LEARNERS_WORK:
        return Path("..")
    for folder in (Path(), Path(DEFAULT_FOLDER)):
        has_lessons = any((folder / lesson.file_name).exists() for lesson in LESSONS)
        if has_lessons or (folder / STATE_FOLDER).is_dir():
            return folder
    return None


def require_course_folder() -> Path:
    folder = find_course_folder()
    if folder is None:
        raise NoCourseFolderError(
            f"{Path.cwd()} is not a course folder. Change to the folder with your notebooks, or "
            f"make one with: {command('start')}"
        )
    return folder


@dataclass
class Update:
    """The names of the files that `update_folder` has looked at, by what became of them."""

    copied: list[str] = field(default_factory=list)
    refreshed: list[str] = field(default_factory=list)
    outdated: list[str] = field(default_factory=list)  # They hold the learner's work.


def update_folder(folder: Path) -> Update:
    """Copy what is missing, and refresh what an update has changed and the learner has not used."""
    (folder / STATE_FOLDER).mkdir(parents=True, exist_ok=True)
    update, known = Update(), _read_state(folder, _EDITIONS)
    lessons = {lesson.file_name: lesson for lesson in LESSONS}
    for name in (*lessons, *PAGES):
        path, todays = folder / name, bundled("notebooks", name).read_bytes()
        if _create(path, todays):
            update.copied.append(name)
        # In a copy of today's version, all that differs is the learner's doing.
        elif known.get(name) != _digest(todays) and path.is_file():
            content = path.read_bytes()
            is_as_copied = _digest(content) == known.get(name)
            is_outdated, holds_work = _compare(content, todays, lessons.get(name))
            if is_outdated and holds_work and not is_as_copied:
                update.outdated.append(name)
                continue
            if is_outdated or is_as_copied:
                _replace(path, todays)
                update.refreshed.append(name)
        known[name] = _digest(todays)
    _write_state(folder, _EDITIONS, known)
    (folder / MANUAL).mkdir(exist_ok=True)
    for name, text in manual_pages().items():
        if not _create(path := folder / MANUAL / name, text) and path.read_bytes() != text:
            _replace(path, text)
    return update


def _compare(content: bytes, todays: bytes, lesson: Lesson | None) -> tuple[bool, bool]:
    """Say whether a file lacks today's text, and whether it holds work of the learner's."""
    if lesson is None:  # A page with another title is the learner's own, and none of ours.
        is_ours = content.splitlines()[:1] == todays.splitlines()[:1]
        return is_ours and content != todays, False
    try:
        return not has_todays_text(content, lesson), bool(own_cells(content, lesson))
    except UnknownCellsError:
        return True, True


def add_solution(folder: Path, lesson: Lesson) -> Path:
    """Copy a solution into a subfolder, where the grader does not take it for the learner's."""
    content = lesson.solution.read_bytes()
    return _keep(folder / "solutions" / lesson.file_name, content)


def reset_lesson(folder: Path, lesson: Lesson, keep_answers: bool = False) -> Path | None:
    """Put a fresh notebook in place, and return the backup of the old one if there was one."""
    path, todays = folder / lesson.file_name, lesson.notebook.read_bytes()
    carries_over = keep_answers and path.exists()
    backup = _replace(path, with_answers(path.read_bytes(), lesson) if carries_over else todays)
    _write_state(folder, _EDITIONS, _read_state(folder, _EDITIONS) | {path.name: _digest(todays)})
    return backup


def count_hint(folder: Path, exercise_id: str) -> int:
    """Note that a hint was asked for, and return how often it has been."""
    counts = _read_state(folder, _HINTS).items()
    asked = Counter({name: max(0, n) for name, n in counts if isinstance(n, int)})
    asked[exercise_id] += 1
    _write_state(folder, _HINTS, asked)
    return asked[exercise_id]


def open_jupyterlab(folder: Path, first_notebook: str | None) -> int:
    starting = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={folder.resolve()}"]
    if first_notebook:
        starting.append(f"--LabApp.default_url=/lab/tree/{first_notebook}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        starting.append("--allow-root")  # As in most containers.
    # Kernels and terminals must find this environment even if it was never activated.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    environment = os.environ | {"PATH": path, "JUPYTER_PREFER_ENV_PATH": "1"}
    # Our defaults open the Markdown pages as they are meant to be read. The user's settings win.
    configs = [os.environ.get("JUPYTER_CONFIG_PATH"), str(Path(__file__).with_name("jupyter"))]
    environment["JUPYTER_CONFIG_PATH"] = os.pathsep.join(filter(None, configs))
    environment.pop("AMPCOURSE_COMMAND", None)  # In there, `ampcourse` is on the PATH.
    checkout = Path(__file__).resolve().parents[2]
    if (checkout / "hatch_build.py").exists():
        # `python -m ampcourse` works there uninstalled, but kernels start in another folder.
        search_path = [str(checkout), os.environ.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    with subprocess.Popen(starting, cwd=folder, env=environment) as lab:
        try:
            while True:
                # Ctrl-C reaches JupyterLab too, which asks before it shuts down.
                with suppress(KeyboardInterrupt):
                    return lab.wait()
        finally:
            lab.terminate()


def _read_state(folder: Path, name: str) -> dict[str, Any]:
    """Read one of the course folder's state files. A missing or damaged one counts as empty."""
    with suppress(OSError, ValueError, AttributeError):
        return dict(json.loads((folder / STATE_FOLDER / name).read_bytes()).items())
    return {}


def _write_state(folder: Path, name: str, state: dict[str, Any]) -> None:
    (folder / STATE_FOLDER).mkdir(exist_ok=True)
    with replacing(folder / STATE_FOLDER / name) as file:
        file.write(json.dumps(state).encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _replace(path: Path, content: bytes) -> Path | None:
    """Return the backup of the file that was there."""
    backup = None
    if path.exists():
        name = f"{path.stem}_{datetime.now():%Y-%m-%d_%H-%M-%S}{path.suffix}"
        backup = _keep(path.parent / "backups" / name, path.read_bytes())
    with replacing(path) as file:
        file.write(content)
    return backup


def _keep(path: Path, content: bytes) -> Path:
    """Store a file under the first name that is free or already has this very content."""
    path.parent.mkdir(exist_ok=True)
    paths = (path.with_stem(f"{path.stem}_{n}") if n > 1 else path for n in count(1))
    return next(
        p for p in paths if _create(p, content) or (p.is_file() and p.read_bytes() == content)
    )


def _create(path: Path, content: bytes) -> bool:
    """Write a new file, whole or not at all. Return False if the name is taken."""
    if os.path.lexists(path):
        return False
    with replacing(path) as file:
        file.write(content)
    return True
