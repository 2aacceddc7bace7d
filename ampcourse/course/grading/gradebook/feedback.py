"""A student's file of feedback, in which each grading goes on top of the earlier ones."""

import re
from itertools import count
from pathlib import Path

from ampcourse._files import replacing, text_of

_DIVIDER = f"\n{' Earlier feedback ':=^100}\n\n"


def add_feedback(folder: Path, stem: str, text: str) -> None:
    """Put new feedback on top of a student's file.

    The first line of `text` names the student, and tells their file from another's.
    """
    text = text.encode(errors="backslashreplace").decode()
    # The results may be copied to a file system that ignores case, or has shorter names.
    stem = re.sub(r'[\x00-\x1f<>:"/\\|?*]', "_", stem).encode()[:200].decode(errors="ignore")
    files = {path.name.casefold(): path for path in folder.iterdir()}
    for name in (f"{stem} ({n}).txt" if n > 1 else f"{stem}.txt" for n in count(1)):
        path = files.get(name.casefold(), folder / name)
        earlier = text_of(path.read_bytes()).replace("\r\n", "\n") if path.exists() else ""
        if not earlier or text.partition("\n")[0] in earlier.split("\n"):
            break
    if text not in earlier.partition(_DIVIDER)[0]:
        with replacing(path) as file:
            file.write(_DIVIDER.join(filter(None, [text, earlier])).encode())
