"""Find the notebooks in what a student handed in: a folder or a zip, laid out in any way."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from ampcourse.course.grading.submissions.archives import (
    ArchiveError,
    Unpacker,
    is_notebook,
    is_zip,
)
from ampcourse.course.pages import MANUAL, PAGES
from ampcourse.course.workspace import NOT_THE_LEARNERS_WORK

_LEFTOVERS = ("__MACOSX", "__pycache__", "site-packages")
_OTHER_ARCHIVES = (".7z", ".rar", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")


def is_leftover(name: str) -> bool:
    """Whether a file or folder is some program's, as .ipynb_checkpoints is."""
    return (name.startswith(".") and name != "..") or name in _LEFTOVERS


class Gathered:
    """The files that were found in one hand-in.

    `notebooks` has each one's path, and the name by which the student knows it.
    """

    def __init__(self, unpacker: Unpacker) -> None:
        self.notebooks: dict[Path, str] = {}
        self.other_files: list[str] = []
        self.errors: list[str] = []
        self.notes: list[str] = []
        self._unpacker = unpacker

    def add_folder(self, folder: Path) -> None:
        def unlistable(error: OSError) -> None:
            self._cannot_read(Path(error.filename).name, f"{error.strerror}.")

        for parent, subfolders, files in os.walk(folder, onerror=unlistable):
            subfolders[:] = sorted(name for name in subfolders if not is_leftover(name))
            for path in (Path(parent, file) for file in sorted(files)):
                name = PurePosixPath(path.relative_to(folder).as_posix())
                if not self._is_wanted(name):
                    continue
                if path.is_symlink():
                    self._cannot_read(name, "it is a link, not a file.")
                elif is_zip(name):
                    self.add_archive(path, str(name), prefix=f"{name}/")
                else:
                    self.notebooks[path] = str(name)

    def add_archive(self, path: Path, name: str, prefix: str = "") -> None:
        try:
            members = self._unpacker.unpack(path, self._is_wanted)
        except ArchiveError as error:
            self._cannot_read(name, str(error))
        except OSError as error:
            self._cannot_read(name, f"{error.strerror}.")
        else:
            for member in sorted(members, key=lambda member: member.name):
                if member.path:
                    self.notebooks[member.path] = f"{prefix}{member.name}"
                else:
                    self._cannot_read(f"{prefix}{member.name}", member.problem)

    def _is_wanted(self, name: PurePosixPath) -> bool:
        """Whether this is a notebook or a zip to open. What is not is noted, to be named later."""
        if any(map(is_leftover, name.parts)):
            return False
        if not is_notebook(name) and not is_zip(name):
            if name.name.lower().endswith(_OTHER_ARCHIVES):
                self._cannot_read(name, "of all archives, only a zip is opened.")
            elif name.name not in PAGES and name.parent.name != MANUAL:
                self.other_files.append(str(name))
            return False
        for folder in name.parts[:-1]:
            if folder in NOT_THE_LEARNERS_WORK:
                note = f"Notebooks in {folder}/ do not count."
                if note not in self.notes:
                    self.notes.append(note)
                return False
        return True

    def _cannot_read(self, name: object, cause: str) -> None:
        self.errors.append(f"Cannot read {name}: {cause}")


@contextmanager
def gather(hand_in: Path) -> Iterator[Gathered]:
    """Find the notebooks in a folder or a zip. Unpacked files last until the block ends."""
    with tempfile.TemporaryDirectory(prefix="amp", ignore_cleanup_errors=True) as scratch:
        gathered = Gathered(Unpacker(Path(scratch)))
        if hand_in.is_dir():
            gathered.add_folder(hand_in)
        else:
            gathered.add_archive(hand_in, hand_in.name)
        yield gathered
