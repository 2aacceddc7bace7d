"""Mend what autodoc would get wrong in our signatures and docstrings."""

import inspect
import re
from typing import Any

from sphinx.application import Sphinx
from sphinx.util.inspect import stringify_signature

from website.reference import documented_names, public_names

_CODE = re.compile(r"`[^`]+`(?P<letter>\w)?")


def _signature(
    app: Sphinx, what: str, name: str, value: Any, options: Any, found: str | None, result: Any
) -> tuple[str, None] | None:
    """Show a class's `__init__`. Autodoc prefers `__new__`, which mostly takes anything."""
    if what != "class" or not found:
        return None
    # Nobody calls a result's class. But a list of attributes relies on the signature for its types.
    is_a_result = name in documented_names() and name not in public_names()
    if is_a_result and "Attributes:" not in (value.__doc__ or ""):
        return "", None
    if not getattr(value.__init__, "__module__", "").startswith("ampcourse"):
        return None
    given = list(inspect.signature(value.__init__).parameters.values())[1:]
    public = inspect.Signature([each for each in given if not each.name.startswith("_")])
    # A dataclass writes "<factory>" for some defaults, which Sphinx cannot parse.
    return stringify_signature(public, unqualified_typehints=True).replace("<factory>", "..."), None


def _end_code_before_letters(*arguments: Any) -> None:
    """Ends code that a letter follows, as in "`n`th", which reStructuredText would not."""

    def ended(code: re.Match[str]) -> str:
        return f"{code[0][:-1]}\\ {code['letter']}" if code["letter"] else code[0]

    lines = arguments[-1]
    lines[:] = _CODE.sub(ended, "\n".join(lines)).split("\n")


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-signature", _signature)
    app.connect("autodoc-process-docstring", _end_code_before_letters)
