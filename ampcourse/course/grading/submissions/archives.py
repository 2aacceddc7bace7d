"""Take a student's notebooks out of a zip, trusting neither its names nor its sizes."""

import re
import stat
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePosixPath

MAX_MEGABYTES = 200
MAX_FILES = 1_000

_ENCRYPTED, _UTF_8_NAME = 0x1, 0x800
_SPLIT_MARK = 4  # The bytes that may come before the first file
# zipfile expands the other methods without any bound on memory.
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError, OverflowError)
_OUTSIDE = re.compile(r"^/|^[A-Za-z]:/|(^|/)\.\.(/|$)")
_UNFIT_FOR_A_FILE_NAME = re.compile(
    r'[\x00-\x1f<>:"|?*]|^(?=(con|prn|aux|nul|com\d|lpt\d)\.)', re.I
)


def is_notebook(name: PurePosixPath) -> bool:
    """Whether a file name is a notebook's.

    Browsers and mail programs add an ending of their own to an unknown type of file.
    """
    return name.name.lower().endswith((".ipynb", ".ipynb.json", ".ipynb.txt"))


def is_zip(name: PurePosixPath) -> bool:
    return name.suffix.lower() == ".zip"


class ArchiveError(ValueError):
    """An archive or one of its files is of no use. The message completes "Cannot read NAME: "."""


class _TooLargeError(ArchiveError):
    pass


@dataclass(frozen=True)
class Member:
    """A notebook in an archive: where it was unpacked, or why it was not."""

    name: PurePosixPath
    path: Path | None = None
    problem: str = ""


class Unpacker:
    """Unpacks into `folder`. The limits hold for all of its archives together."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._bytes_left, self._files_left = MAX_MEGABYTES * 2**20, MAX_FILES

    def unpack(self, path: Path, wanted: Callable[[PurePosixPath], bool]) -> list[Member]:
        """Unpack the wanted notebooks, and the modules beside them."""
        if path.stat().st_size > MAX_MEGABYTES * 2**20:
            raise ArchiveError(f"it is larger than the limit of {MAX_MEGABYTES} MB.")
        with opened(path) as archive:
            return list(self._members(archive, wanted))

    def _members(
        self, archive: zipfile.ZipFile, wanted: Callable[[PurePosixPath], bool]
    ) -> Iterator[Member]:
        entries = entries_of(archive)
        # An archive's folders get names of our own, so none of its paths reaches the file system.
        homes: dict[PurePosixPath, Path] = {}
        for name, entry in entries:
            if not wanted(name):
                continue
            self._count_file()
            nested = "a zip inside a zip is not opened." if is_zip(name) else ""
            if problem := _objection_to(name, entry) or nested:
                yield Member(name, problem=problem)
                continue
            if name.parent not in homes:
                homes[name.parent] = Path(tempfile.mkdtemp(dir=self._folder))
            yield self._extract(archive, entry, name, homes[name.parent])
        for name, entry in entries:
            if name.suffix == ".py" and name.parent in homes and not name.name.startswith("."):
                self._count_file()
                if (module := self._extract(archive, entry, name, homes[name.parent])).problem:
                    yield module

    def _count_file(self) -> None:
        self._files_left -= 1
        if self._files_left < 0:
            raise ArchiveError(
                f"it has more than the limit of {MAX_FILES:,} notebooks and modules."
            )

    def _extract(
        self, archive: zipfile.ZipFile, entry: zipfile.ZipInfo, name: PurePosixPath, home: Path
    ) -> Member:
        try:
            content = read_member(archive, name, entry, self._bytes_left)
        except _TooLargeError:
            raise
        except ArchiveError as error:
            return Member(name, problem=str(error))
        self._bytes_left -= len(content)
        path = free_path(home, PurePosixPath(name.name))
        path.write_bytes(content)
        return Member(name, path)


def opened(path: Path) -> zipfile.ZipFile:
    if not path.is_file():
        raise ArchiveError("it is not a regular file.")
    with suppress(*_DAMAGE):
        archive = zipfile.ZipFile(path)
        # Of a zip that was cut off, zipfile opens the last zip inside it that is whole.
        if min((entry.header_offset for entry in archive.infolist()), default=0) <= _SPLIT_MARK:
            return archive
        archive.close()
    raise ArchiveError("it is not a zip file, or it was cut off.")


def entries_of(archive: zipfile.ZipFile) -> list[tuple[PurePosixPath, zipfile.ZipInfo]]:
    return [(_name_of(e), e) for e in archive.infolist() if not e.filename.endswith("/")]


def read_member(
    archive: zipfile.ZipFile,
    name: PurePosixPath,
    entry: zipfile.ZipInfo,
    room: int = MAX_MEGABYTES * 2**20,
) -> bytes:
    if problem := _objection_to(name, entry):
        raise ArchiveError(problem)
    try:
        with archive.open(entry) as source:
            content = source.read(room + 1)
    except _DAMAGE:
        raise ArchiveError("it is damaged. Make the zip again.") from None
    require_room(len(content), room)
    return content


def require_room(size: int, room: int) -> None:
    if size > room:
        raise _TooLargeError(
            f"it unpacks to more than the limit of {MAX_MEGABYTES} MB. Clear the notebooks' "
            "outputs, and make the zip again."
        )


def free_path(home: Path, name: PurePosixPath) -> Path:
    """A new place in `home` that is as near to `name` as every file system allows."""
    if _OUTSIDE.search(str(name)):
        raise ArchiveError("its path leads out of the archive.")
    *folders, last = (_UNFIT_FOR_A_FILE_NAME.sub("_", part) for part in name.parts)
    folder = home.joinpath(*(part[:50] for part in folders))
    folder.mkdir(parents=True, exist_ok=True)
    stem, *_ = re.split(r"(\.ipynb|\.tar)?\.\w{1,10}$", last, flags=re.IGNORECASE)
    choices = (folder / f"{stem[:50]}{f'_{n}' if n else ''}{last[len(stem) :]}" for n in count())
    return next(choice for choice in choices if not choice.exists())


def _name_of(entry: zipfile.ZipInfo) -> PurePosixPath:
    name = entry.filename
    if not entry.flag_bits & _UTF_8_NAME:
        try:  # macOS writes UTF-8 without saying so.
            name = name.encode("cp437").decode()
        except UnicodeError:
            name = entry.filename
    return PurePosixPath(name.replace("\\", "/"))  # As some Windows tools write them.


def _objection_to(name: PurePosixPath, entry: zipfile.ZipInfo) -> str:
    if _OUTSIDE.search(str(name)):
        return "its path leads out of the archive."
    if stat.S_ISLNK(entry.external_attr >> 16):
        return "it is a link, not a file."
    if entry.flag_bits & _ENCRYPTED:
        return "it needs a password. Make the zip without one."
    if entry.compress_type not in _METHODS:
        return "it has an unusual compression. Make the zip with the usual one, Deflate."
    return ""
