"""Fill a fact's wording with its values."""

import re
import textwrap
from string import Formatter
from typing import Any

import torch

from ampcourse.doctor.evidence import Fact
from ampcourse.tracing.measures import Share, type_name

_MOST_NAMES = 3


def spoken(op: str) -> str:
    return "a cast" if op in ("_to_copy", "copy_", "to") else op


def first_line(message: str) -> str:
    """Returns the part of an error's message that a finding quotes."""
    return " ".join(message.strip().split("\n")[0].split()).rstrip(".")


def some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


class _Formatter(Formatter):
    """A formatter that also knows `{op:spoken}`, and for lists `and`, `some` and `semicolons`."""

    def format_field(self, value: Any, format_spec: str) -> str:
        if format_spec == "spoken":
            return spoken(value)
        if format_spec in ("and", "some", "semicolons"):
            items = [self.format_field(item, "") for item in value]
            joint = " and " if format_spec == "and" else "; "
            return some(items) if format_spec == "some" else joint.join(items)
        if isinstance(value, Fact):
            return self.format(value.wording, **value.values)
        if isinstance(value, Share):
            return f"{value.part:,} of {value.whole:,}"
        return type_name(value) if isinstance(value, torch.dtype) else format(value, format_spec)


def phrase(fact: Fact) -> str:
    return _Formatter().format_field(fact, "")


def sentence(fact: Fact) -> str:
    """Word a fact as a sentence. A name at its start keeps its spelling."""
    return re.sub(r"^(a|all|the|this) ", lambda word: word[0].capitalize(), phrase(fact))


def filled(text: str, indent: str = "") -> str:
    wrapper = textwrap.TextWrapper(100, indent, " " * len(indent))
    wrapper.break_long_words = wrapper.break_on_hyphens = False
    return wrapper.fill(text)
