"""Write a file so that a crash or a full disk leaves the old one intact."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a file to write to, which takes the place of `path` once it is complete and on disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def text_of(content: bytes) -> str:
    """Decode a file that a person has saved, as Unicode or else in an older Windows encoding."""
    from bs4 import UnicodeDammit

    likely = [json.detect_encoding(content), "windows-1252", "latin-1"]
    return (content and UnicodeDammit(content, user_encodings=likely).unicode_markup) or ""
