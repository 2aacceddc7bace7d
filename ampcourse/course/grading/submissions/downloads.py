"""Recognise a download from Canvas, Moodle or Gradescope by its names, and say whose each file is.

Canvas:      wellslane_LATE_334244_394803489_01_floats-1.ipynb
Moodle:      Lane Wells_657717_assignsubmission_file_/01_floats.ipynb, or that without the folder
Gradescope:  submission_12345678/01_floats.ipynb, with the names in submission_metadata.yml
"""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import PurePosixPath

from ruamel.yaml import YAML, YAMLError

from ampcourse._files import text_of
from ampcourse.course.grading.submissions.archives import is_notebook, is_zip

METADATA = "submission_metadata.yml"
# Canvas writes names in lower case, which tells them from a camera's IMG_20261003_142233_1.jpg.
_CANVAS_IDS = r"(?P<id>{})_((?P<upload>\d{{3,}})_(?P<file>.+)|(text|link)\.html)"
_CANVAS_USER = r"_(?P<late>LATE_|late_)?" + _CANVAS_IDS.format(r"[1-9]\d*")
_CANVAS = re.compile(r"(?P<name>[^/A-Z]+?)" + _CANVAS_USER)
# Canvas keeps a number at the end of a name, as in the group cs_101, but none in its middle.
_CANVAS_NUMBERED = re.compile(r"(?P<name>[^/A-Z]+?_\d+)" + _CANVAS_USER)
_CANVAS_ANONYMOUS = re.compile(
    r"(?P<late>LATE_)?(?P<name>anon)_" + _CANVAS_IDS.format("[A-Za-z0-9]+")
)
# The default group has no number.
_MOODLE = re.compile(
    r"(?P<name>[^/]+?)(_(?P<id>\d+))?_assignsubmission_[a-z]+_?/?(?P<file>.*)", re.DOTALL
)
_GRADESCOPE = re.compile(r"(?P<id>submission_\d+)/(?P<file>.+)", re.DOTALL)

Matches = dict[PurePosixPath, re.Match[str]]


class LayoutError(ValueError):
    """The folder of the class, or the one for its results, cannot be used."""


class System(StrEnum):
    CANVAS = "Canvas"
    MOODLE = "Moodle"
    GRADESCOPE = "Gradescope"


@dataclass(frozen=True)
class Person:
    """A student as a download names them.

    `id` is the system's. Only Canvas marks a late hand-in, and only Gradescope gives a time.
    """

    name: str
    id: str = ""
    late: bool | None = None
    submitted: str = ""
    system: System | None = None
    group: str = ""  # The same for all who have handed in together


@dataclass(frozen=True)
class Share:
    """One hand-in. `files` maps each name in the download to the one that the student gave it."""

    people: tuple[Person, ...]
    files: dict[PurePosixPath, PurePosixPath]


def shares_in(
    names: Iterable[PurePosixPath], read: Callable[[PurePosixPath], bytes], may_be_wrapped: bool
) -> list[Share]:
    """Return the hand-ins among these files, or none if the files are not a download.

    With `may_be_wrapped`, the download may lie inside folders that hold nothing else.
    """
    names = list(names)
    top = PurePosixPath()
    while names:
        inside = {name: name.relative_to(top).as_posix() for name in names}
        folders = {
            match["id"] for text in inside.values() if (match := _GRADESCOPE.fullmatch(text))
        }
        if folders and top / METADATA in inside:
            return _from_gradescope(inside, read(top / METADATA))
        if shares := _from_moodle(inside) or _from_canvas(inside):
            return shares
        if len(folders) > 1:
            raise LayoutError(
                f"This looks like an export of Gradescope, but {METADATA} with the students' "
                "names is missing. Put it back beside the submission folders."
            )
        first, *others = {text.partition("/")[:2] for text in inside.values()}
        if others or not (first[1] and may_be_wrapped):
            break
        top /= first[0]
    return []


def _from_moodle(inside: dict[PurePosixPath, str]) -> list[Share]:
    files: dict[Person, dict[PurePosixPath, PurePosixPath]] = defaultdict(dict)
    for path, match in _matches(inside, _MOODLE).items():
        person = Person(match["name"], match["id"] or "", system=System.MOODLE)
        files[person][path] = _own_name(match["file"] or "text")
    return [Share((person,), own) for person, own in files.items()]


def _from_canvas(inside: dict[PurePosixPath, str]) -> list[Share]:
    """Return the hand-ins among these files, if they are a download from Canvas.

    Other files easily match Canvas's names by chance, so there has to be a notebook or a zip.
    """
    by_id: dict[str, Matches] = defaultdict(dict)
    for path, match in (_matches(inside, _CANVAS_ANONYMOUS) or _canvas_matches(inside)).items():
        by_id[match["id"]][path] = match
    paths = [path for matches in by_id.values() for path in matches]
    zips = sum(map(is_zip, paths))
    if not zips and not any(map(is_notebook, paths)):
        return []
    shares = [_canvas_share(id, matches) for id, matches in by_id.items()]
    # cs_101_2026_ada.zip and cs_101_2026_bob.zip are two students, and not two files of "cs".
    return [] if len(shares) == 1 and zips > 1 else shares


def _canvas_matches(inside: dict[PurePosixPath, str]) -> Matches:
    """Parse Canvas's file names, some of which can be read in two ways.

    a_1_200_300_x is upload 300 of a group a_1, or upload 200, called 300_x, of user 1.
    """
    short, numbered = _matches(inside, _CANVAS), _matches(inside, _CANVAS_NUMBERED)
    unclear = [path for path in numbered if short[path]["id"] != numbered[path]["id"]]
    # The uploads to one assignment have numbers of about the same size.
    clear = [match["upload"] for path, match in short.items() if path not in unclear]
    if sizes := [math.log1p(int(upload)) for upload in clear if upload]:
        usual = statistics.median(sizes)

        def oddness(match: re.Match[str]) -> float:
            # A text entry has no upload. It beats a number that is off by a factor of three.
            return abs(math.log1p(int(match["upload"])) - usual) if match["upload"] else math.log(3)

        return short | {path: min(short[path], numbered[path], key=oddness) for path in unclear}
    # With nothing to compare, the short names hold if each has one id, and each id one name.
    pairs = {(match["name"], match["id"]) for match in short.values()}
    is_sound = all(len(set(side)) == len(pairs) for side in zip(*pairs, strict=True))
    return short if is_sound else short | numbered


def _canvas_share(id: str, matches: Matches) -> Share:
    name, *others = sorted({match["name"] for match in matches.values()})
    if others:
        raise LayoutError(
            f"The file names give {name} and {others[0]} the same id, {id}. If this is no "
            "download of Canvas, put each student's files into a folder of their own."
        )
    late = any(match["late"] for match in matches.values())
    # Where each member of a group gets a copy, the copies have the same upload's number.
    group = min(match["upload"] or "" for match in matches.values())
    files = {path: _own_name(match["file"] or "text") for path, match in matches.items()}
    return Share((Person(name, id, late, system=System.CANVAS, group=group),), files)


def _matches(inside: dict[PurePosixPath, str], pattern: re.Pattern[str]) -> Matches:
    return {path: match for path, text in inside.items() if (match := pattern.fullmatch(text))}


def _own_name(name: str) -> PurePosixPath:
    """Remove the -1 that Canvas adds to a second upload, so that a module can be imported."""
    return PurePosixPath(re.sub(r"-\d+\.py$", ".py", name))


def _from_gradescope(inside: dict[PurePosixPath, str], metadata: bytes) -> list[Share]:
    try:
        # All as text, so that an id keeps its leading zeros. An export may have stray end marks.
        entries = YAML(typ="base").load(re.sub(r"(?m)^\.\.\.\s*$", "", text_of(metadata)))
        people = {
            folder: tuple(
                Person(
                    who[":name"],
                    _student_id(who),
                    None,
                    entry.get(":created_at", ""),
                    System.GRADESCOPE,
                    folder,
                )
                for who in entry[":submitters"]
            )
            for folder, entry in entries.items()
        }
    except (YAMLError, AttributeError, KeyError, TypeError):
        raise LayoutError(
            f"{METADATA} does not list each submission with its :submitters:. Export it again."
        ) from None
    files: dict[str, dict[PurePosixPath, PurePosixPath]] = {folder: {} for folder in people}
    for name, text in inside.items():
        if match := _GRADESCOPE.fullmatch(text):
            files.setdefault(match["id"], {})[name] = PurePosixPath(match["file"])
    # A submission that nobody is assigned to still gets a row, under its folder's name.
    return [Share(people.get(key) or (Person(key),), own) for key, own in files.items()]


def _student_id(submitter: dict[str, str]) -> str:
    number = submitter.get(":sid", "")
    return number if number not in ("", "~", "null") else submitter.get(":email", "")
