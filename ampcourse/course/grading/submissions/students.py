"""Find a class's students: in a folder with an entry for each, or in a download of them all."""

import os
import shutil
import tempfile
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import filterfalse
from pathlib import Path, PurePosixPath

from ampcourse.course.grading.submissions import archives
from ampcourse.course.grading.submissions.downloads import (
    METADATA,
    LayoutError,
    Person,
    Share,
    shares_in,
)
from ampcourse.course.grading.submissions.gathering import is_leftover
from ampcourse.course.grading.submissions.groups import with_groups

_MOST_OTHER_FILES = 20


@dataclass(frozen=True)
class Student:
    """One person of a class, with their work.

    `hand_in` is a folder or a zip. `problems` are about files that did not get into it.
    """

    person: Person
    hand_in: Path
    problems: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.person.name


@contextmanager
def find_students(source: Path) -> Iterator[tuple[list[Student], list[str]]]:
    """Give the students by name, and the files that are nobody's. Copies last until the end."""
    with tempfile.TemporaryDirectory(prefix="amp", ignore_cleanup_errors=True) as scratch:
        students, strays = _from_download(source, Path(scratch), is_an_entry=False)
        if source.is_dir():
            # Beside a download there may be more, such as a folder that came by mail.
            others = strays if students else os.listdir(source)  # noqa: PTH208
            entries = {source / PurePosixPath(name).parts[0] for name in others}
            more, strays = _from_entries(entries, Path(scratch))
            students += more
        if not students:
            raise LayoutError(
                f"There are no students in {source.resolve()}. It needs one subfolder or zip for "
                "each, or a download of Canvas, Moodle or Gradescope. Unpack any other zip of a "
                "class first. To grade one learner's notebooks, leave out --class."
            )
        for (name, id), count in Counter((s.name, s.person.id) for s in students).items():
            if id and count > 1:
                raise LayoutError(
                    f"{name}, with the id {id}, is there {count} times. Does {source} hold two "
                    "downloads, or one both zipped and unpacked? Keep one."
                )
        yield sorted(students, key=lambda student: student.name.casefold()), sorted(strays)


def _from_entries(entries: set[Path], scratch: Path) -> tuple[list[Student], list[str]]:
    students, strays, names = [], [], {}
    for path in sorted(entry for entry in entries if not is_leftover(entry.name)):
        if not (path.is_dir() or path.suffix.lower() == ".zip"):
            strays.append(path.name)
            continue
        found, loose = _from_download(path, scratch, is_an_entry=True)
        students += found
        strays += [f"{path.name}/{name}" for name in loose]
        if not found:
            names[path] = _plain(path.name if path.is_dir() else path.stem)
    uses = Counter(names.values())
    # Whether kim and kim.zip are one person is for the teacher to say, so both get a row.
    for path, name in names.items():
        students.append(Student(Person(name if uses[name] == 1 else _plain(path.name)), path))
    return students, strays


def _from_download(path: Path, scratch: Path, is_an_entry: bool) -> tuple[list[Student], list[str]]:
    """Give each hand-in a folder of its own, as a teacher would by hand."""
    with ExitStack() as stack:
        files: _Folder | _Zip = _Folder(path)
        if not path.is_dir():
            try:
                files = _Zip(stack.enter_context(archives.opened(path)))
            except (archives.ArchiveError, OSError) as error:
                if is_an_entry and not _is_named_as_canvas_does(path):
                    return [], []  # Grading reports it, for that student alone.
                cause = f"{error.strerror}." if isinstance(error, OSError) else error
                raise LayoutError(f"Cannot read {path}: {cause} Download it again.") from None
        names = [name for name in files.names if not any(map(is_leftover, name.parts))]
        shares = shares_in(names, files.read, may_be_wrapped=is_an_entry or path.is_file())
        if is_an_entry and _may_be_one_students(path, shares):
            return [], []
        students = [student for share in shares for student in _placed(share, files, scratch)]
    people = with_groups([(student.person, student.hand_in) for student in students])
    students = [replace(s, person=person) for s, person in zip(students, people, strict=True)]
    owned = {name for share in shares for name in share.files}
    loose = (n for n in names if n not in owned and n.name != METADATA)
    return students, [name.as_posix() for name in loose] if students else []


def _may_be_one_students(entry: Path, shares: list[Share]) -> bool:
    """Whether an entry may be one student's own, although it looks like a download.

    Kim's folder stays hers if all that looks like Canvas in it is hw_2026_1003_final.ipynb.
    """
    people = [person for share in shares for person in share.people]
    is_plain_canvas = all(person.late is False and person.name != "anon" for person in people)
    has_one_name = len({person.name for person in people}) < 2
    return is_plain_canvas and has_one_name and not _is_named_as_canvas_does(entry)


def _is_named_as_canvas_does(entry: Path) -> bool:
    return entry.name.lower().startswith("submissions")


class _Folder:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.names = []
        for parent, subfolders, files in os.walk(path):
            subfolders[:] = [name for name in subfolders if not is_leftover(name)]
            inside = PurePosixPath(Path(parent).relative_to(path).as_posix())
            self.names += [inside / name for name in files]

    def read(self, name: PurePosixPath) -> bytes:
        return (self._path / name).read_bytes()

    def copy(self, name: PurePosixPath, target: Path, room: int) -> None:
        source = self._path / name
        if source.is_symlink() or not source.is_file():
            raise archives.ArchiveError("it is a link, or not a regular file.")
        archives.require_room(source.stat().st_size, room)
        shutil.copyfile(source, target)


class _Zip:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self._entries = archive, dict(archives.entries_of(archive))
        self.names = list(self._entries)

    def read(self, name: PurePosixPath) -> bytes:
        try:
            return archives.read_member(self._archive, name, self._entries[name])
        except archives.ArchiveError as error:
            raise LayoutError(f"Cannot read {name}: {error}") from None

    def copy(self, name: PurePosixPath, target: Path, room: int) -> None:
        target.write_bytes(archives.read_member(self._archive, name, self._entries[name], room))


def _placed(share: Share, files: _Folder | _Zip, scratch: Path) -> list[Student]:
    folder, problems = Path(tempfile.mkdtemp(dir=scratch)), []
    room = archives.MAX_MEGABYTES * 2**20
    work = sorted(pair for pair in share.files.items() if _is_work(pair[1]))
    if len(work) > archives.MAX_FILES:
        work, problems = [], [f"There are more than {archives.MAX_FILES:,} notebooks and modules."]
    for name, own_name in work:
        try:
            target = archives.free_path(folder, own_name)
            files.copy(name, target, room)
            room -= target.stat().st_size
        except archives.ArchiveError as error:
            problems.append(f"Cannot read {own_name}: {error}")
        except OSError as error:
            problems.append(f"Cannot read {own_name}: {error.strerror}.")
    # The other files are only ever named, so an empty one will do for each.
    for own_name in sorted(filterfalse(_is_work, share.files.values()))[:_MOST_OTHER_FILES]:
        with suppress(archives.ArchiveError, OSError):
            archives.free_path(folder, own_name).touch()
    people = [replace(person, name=_plain(person.name)) for person in share.people]
    return [Student(person, folder, tuple(problems)) for person in people]


def _is_work(name: PurePosixPath) -> bool:
    return archives.is_notebook(name) or archives.is_zip(name) or name.suffix.lower() == ".py"


def _plain(name: str) -> str:
    """Normalise a name from the file system.

    macOS stores an accent apart from its letter, and Linux allows bytes that are not text.
    """
    return unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode())
