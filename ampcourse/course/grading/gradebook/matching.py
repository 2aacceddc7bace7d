"""Find each student's row from earlier weeks. In doubt there is none, so no mark is overwritten."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import groupby

from ampcourse.course.catalog import Lesson
from ampcourse.course.grading.gradebook.row import Row
from ampcourse.course.grading.spreadsheets import lasting_part, plain
from ampcourse.course.grading.submissions.downloads import Person, System


def name_key(name: str) -> str:
    return plain(lasting_part(name))


def rows_of(
    people: Sequence[Person], rows: Sequence[Row], lessons: Sequence[Lesson]
) -> dict[Person, Row]:
    """Find each person's row in the gradebook.

    The surest signs go first. `lessons` are those that are being graded.
    """
    found: dict[Person, Row] = {}
    namesakes = Counter(name_key(person.name) for person in people)

    def match(
        key_of: Callable[[Person], Hashable],
        keys_of: Callable[[Row], Iterable[Hashable]],
        may_be: Callable[[Person, Row], bool] = _are_of_one_system,
    ) -> None:
        taken, index = set(found.values()), defaultdict(list)
        for row in rows:
            for key in set(keys_of(row)) - {""}:
                index[key].append(row)
        for person in (person for person in people if person not in found):
            free = [r for r in index[key_of(person)] if r not in taken and may_be(person, r)]
            if len(free) == 1:
                found[person] = free[0]
                taken.add(free[0])

    def numbers_of(row: Row) -> set[str]:
        """The ids under which these lessons were handed in, if they were."""
        if not row.marked:
            return {row.id}
        return {row.id_for(lesson) for lesson in lessons or row.marked} - {""}

    def is_of_this_assignment(person: Person, row: Row) -> bool:
        is_known = person.system is not System.MOODLE or lasting_part(person.id) in numbers_of(row)
        return is_known and _are_of_one_system(person, row)

    match(
        lambda person: (lasting_part(person.name), lasting_part(person.id)),
        lambda row: [(lasting_part(row.name), id) for id in {row.id, *numbers_of(row)}],
        is_of_this_assignment,
    )
    match(_lasting_id, lambda row: [_lasting_id(row)])
    match(
        lambda person: namesakes[name_key(person.name)] == 1 and name_key(person.name),
        lambda row: [name_key(row.name)],
        _ids_do_not_tell,
    )
    # A number of Moodle's finds a corrected name, but alone it may be another assignment's.
    match(lambda person: lasting_part(person.id), numbers_of, _share_a_part_of_the_name)
    return found


def _are_of_one_system(person: Person, row: Row) -> bool:
    return len({person.system, row.system} - {None}) < 2


def _ids_do_not_tell(person: Person, row: Row) -> bool:
    return not (_lasting_id(person) and _lasting_id(row))


def _share_a_part_of_the_name(person: Person, row: Row) -> bool:
    theirs, its = (set(re.findall(r"\w+", name_key(one.name))) for one in (person, row))
    return bool(theirs & its) and _are_of_one_system(person, row)


def _lasting_id(someone: Person | Row) -> str:
    """Return the id that lasts all term. Moodle has none: its numbers change each assignment."""
    return "" if someone.system is System.MOODLE else lasting_part(someone.id)


def has_namesake(person: Person, rows: Iterable[Row]) -> bool:
    """Whether one of these rows could be this person's, for all that the download says."""
    return any(
        name_key(row.name) == name_key(person.name) and _ids_do_not_tell(person, row)
        for row in rows
    )


def is_garbled_form(written: str, name: str, had_a_row: bool) -> bool:
    """Whether a wrong code page has made this of the name, as £ukasz or Lukasz of Łukasz.

    What could be someone else's name counts only if this student's own row has gone missing.
    """
    has_symbols = any(c == "?" or not (c.isascii() or c.isalpha()) for c in written)
    if not (has_symbols or had_a_row) or name_key(written) == name_key(name):
        return False
    runs = ("".join(run) for _, run in groupby(name, str.isascii))
    return bool(re.fullmatch("".join(map(_garbled_forms, runs)), written))


def _garbled_forms(letters: str) -> str:
    """Return a pattern for what a wrong code page may have made of these letters.

    Each special letter becomes up to four other signs, and a Latin one may lose its accent.
    """
    if letters.isascii():
        return re.escape(letters)
    is_latin = unicodedata.name(letters[0], "").startswith("LATIN")
    without_accents = f"|[^ ]{{{len(letters)}}}" if is_latin else ""
    return f"([^A-Za-z ]{{1,{4 * len(letters)}}}{without_accents})"
