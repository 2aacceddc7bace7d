"""Read and write tables that a teacher opens in a spreadsheet, and may save again from there."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from ampcourse._files import text_of

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_TRUTH_VALUE_OR_DATE = re.compile(rf"(true|false)\s*|{_MONTH}[\W\d]*\d\s*", re.IGNORECASE)
PLAIN_NUMBER = re.compile(r"0|[1-9]\d{0,10}")  # What a spreadsheet shows and saves in full


class TableError(ValueError):
    """A gradebook or a sheet cannot be used as it is. Nothing in it has been changed."""


@dataclass
class Table:
    """The cells of a CSV file.

    The header and the lines below it have the same length. `above` has titles, if any.
    """

    above: list[list[str]]
    header: list[str]
    lines: list[list[str]]


def read_table(
    path: Path, content: bytes, is_header: Callable[[list[str]], bool], names: Iterable[str]
) -> Table | None:
    """Give None if no line is the header. `is_header` gets a line's cells through `plain`.

    A file does not say which code page it is in. So one that is not in Unicode is trusted only if
    the known `names` have all of its special letters.
    """
    text = text_of(content)
    if text != content.decode(json.detect_encoding(content), "replace"):
        letters = set("".join(names).casefold())
        for word in re.findall(r'[^ \t\r\n,;"]+', text):
            if any(not letter.isascii() and letter not in letters for letter in word.casefold()):
                raise TableError(
                    f"{path} is not a CSV file in UTF-8, so {word[:40]!r} in it may be misread. "
                    'Open it in your spreadsheet, and save it as "CSV UTF-8".'
                )
    for separator in ",;\t":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=True)
        lines: list[list[str]] = []
        fault = None
        try:
            for line in reader:
                lines.append(line)
        except csv.Error as error:
            fault = error
        for place, line in enumerate(lines):
            if is_header(list(map(plain, line))):
                if fault:
                    raise TableError(f"{path} is damaged at line {reader.line_num}: {fault}.")
                width = max(map(len, lines[place:]))
                header, *below = (cells + [""] * (width - len(cells)) for cells in lines[place:])
                return Table(lines[:place], header, [c for c in below if any(map(str.strip, c))])
    return None


def plain(cell: str) -> str:
    """A cell without the differences of case and spacing that mean nothing to a person."""
    return " ".join(unicodedata.normalize("NFKC", cell).casefold().split())


def number_in(cell: str) -> float | None:
    """A mark, with a decimal point or comma. Anything else, such as "excused", gives None."""
    is_number = re.fullmatch(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d\d?)?", cell.strip())
    return float(cell.replace(",", ".")) if is_number else None


def number_as_cell(number: float) -> str:
    return f"{round(number, 2):.15g}"


def as_text(value: str) -> str:
    """Put an apostrophe before what a spreadsheet would take for a formula, number or date."""
    is_safe = not value or (value[0].isalpha() and not _TRUTH_VALUE_OR_DATE.fullmatch(value))
    return value if is_safe else f"'{value}"


def lasting_part(cell: str) -> str:
    """What is left of a name or an id after a spreadsheet has taken it for a number.

    That costs the leading zeros, and may add decimals. A long one becomes 2.02612E+11, which says
    nothing any more.
    """
    if re.fullmatch(r"\d[.,]?\d*E\+\d+", cell.strip(), re.IGNORECASE):
        return ""
    text = " ".join(unicodedata.normalize("NFC", cell).split())
    return re.sub(r"^(\d+)[.,]0+$", r"\1", re.sub(r"^'*0*(?=.)", "", text))
