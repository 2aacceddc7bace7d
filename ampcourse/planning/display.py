"""What the results share: paragraphs and tables in a terminal, and a picture too in a notebook."""

import base64
import textwrap
from abc import ABC, abstractmethod
from html import escape
from importlib.util import find_spec
from typing import Any

from ampcourse._tables import Rows, as_html, as_text


class Code(str):
    """Lines that are shown as they are, to be copied."""


class Shown(ABC):
    @abstractmethod
    def _parts(self) -> list[str | Rows]:
        """Paragraphs and tables."""

    @abstractmethod
    def plot(self) -> Any:
        """A matplotlib figure."""

    def __repr__(self) -> str:
        return "\n\n".join(map(_as_text, self._parts()))

    def _repr_html_(self) -> str:
        parts = list(map(_as_html, self._parts()))
        if find_spec("matplotlib"):
            png = base64.b64encode(self.plot()._repr_png_()).decode()
            parts.append(f'<img alt="A chart of the table" src="data:image/png;base64,{png}">')
        return "\n".join(parts)


def _as_text(part: str | Rows) -> str:
    if isinstance(part, Code):
        return part
    if isinstance(part, str):
        return textwrap.fill(part, 100, break_long_words=False, break_on_hyphens=False)
    return as_text(part)


def _as_html(part: str | Rows) -> str:
    if isinstance(part, Code):
        return f"<pre>{escape(part)}</pre>"
    return f"<p>{escape(part)}</p>" if isinstance(part, str) else as_html(part)
