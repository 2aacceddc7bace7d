"""The site's reference, made from the docstrings: a page for each topic and each public module."""

import inspect
import re
import typing
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import Any

MODULES = [f"ampcourse{part}" for part in ("", ".amp", ".data", ".models", ".plots", ".course")]
# What every example takes for granted. The tests run each one after these lines.
SET_UP = """\
import torch
import ampcourse
from ampcourse import amp, course

model = ampcourse.models.SmallCNN()
optimizer = torch.optim.AdamW(model.parameters())
images, labels = ampcourse.data.mnist()[0][:8]"""
CALLBACKS = [
    f"ampcourse.integrations.{library}.{name}"
    for library in ("transformers", "lightning")
    for name in ("GuardCallback", "DoctorCallback")
]
# A name goes to the page of the package that defines it.
TITLES = {
    "doctor": "The doctor",
    "planning": "Audits and memory",
    "guard": "The guard",
    "precision": "Wrappers and plans",
    "amp": "Apex's interface",
    "training": "The runner and ranks",
    "integrations": "Trainer and Lightning",
    "emulation": "Emulation",
    "numerics": "Formats and rounding",
    "tracing": "Tables of types",
    "data": "Data",
    "models": "Models",
    "plots": "Plots",
    "course": "Calls for lessons",
}
_OTHERWISE = "precision"  # For the few names from a file that lies in no package


def public_names() -> dict[str, Any]:
    modules = map(import_module, MODULES)
    values = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    return {name: value for name, value in values.items() if not inspect.ismodule(value)}


@cache
def documented_names() -> dict[str, Any]:
    """The public names, and our classes that they return or hold, however indirectly."""
    found = public_names()
    values = list(found.values())
    for value in values:  # The list grows as the loop finds more.
        for kind in _classes_in(list(_types_handed_out(value))):
            if not any(kind is known for known in values):
                values.append(kind)
                found[f"{kind.__module__}.{kind.__qualname__}"] = kind
    return found


def members_of(kind: type) -> list[str]:
    """A class's public methods, properties and fields, with those of our own base classes."""
    ours = [base for base in kind.__mro__ if _is_ours(base)]
    names = (name for base in ours for name in [*inspect.get_annotations(base), *vars(base)])
    public = [name for name in dict.fromkeys(names) if name[0] != "_" or name == "__call__"]
    return [name for name in public if not _is_marked_private(getattr(kind, name, None))]


def _is_marked_private(member: Any) -> bool:
    """This is Sphinx's mark for a method that only the package's own modules call."""
    return ":meta private:" in (inspect.getdoc(member) or "")


def _is_ours(value: Any) -> bool:
    return getattr(value, "__module__", "").partition(".")[0] == "ampcourse"


def _types_handed_out(value: Any) -> Iterator[Any]:
    if inspect.isfunction(value):
        yield inspect.get_annotations(value).get("return")
    elif isinstance(value, property):
        yield from _types_handed_out(value.fget)
    elif inspect.isclass(value):
        fields = inspect.get_annotations(value)
        # A subclass of dict[str, Budget] hands out budgets.
        yield [typing.get_args(base) for base in getattr(value, "__orig_bases__", ())]
        for name in members_of(value):
            yield fields.get(name)
            yield from _types_handed_out(inspect.getattr_static(value, name, None))


def _classes_in(annotation: Any) -> Iterator[type]:
    if inspect.isclass(annotation) and _is_ours(annotation):
        yield annotation
    parts = annotation if isinstance(annotation, list | tuple) else typing.get_args(annotation)
    for part in parts:
        yield from _classes_in(part)


def pages() -> dict[str, str]:
    """The text of each page, by its file's name. The first page lists the names of all others."""
    names: dict[str, list[str]] = {topic: [] for topic in TITLES}
    for name, value in documented_names().items():
        topic = getattr(value, "__module__", name).split(".")[1]
        names[topic if topic in names else _OTHERWISE].append(name)
    names["integrations"] += CALLBACKS

    set_up = "".join(f"   {line}\n" for line in SET_UP.splitlines())
    overview = _heading("All names", "=") + ".. _set-up:\n\nThe examples assume these lines.\n\n"
    texts = {"ampcourse": f"{overview}.. code-block:: python\n\n{set_up}\n"}
    for topic, title in TITLES.items():
        listed = "".join(f"   ~{name}\n" for name in names[topic] if name in public_names())
        listed += "".join(f"   {name}\n" for name in names[topic] if name in CALLBACKS)
        table = f".. autosummary::\n   :nosignatures:\n\n{listed}\n"
        texts["ampcourse"] += _heading(title, "-") + table
        texts[f"ampcourse.{topic}"] = _page(title, names[topic])
    return texts


def _page(title: str, names: list[str]) -> str:
    results = [name for name in names if name not in (*public_names(), *CALLBACKS)]
    called = [name for name in names if name not in results]
    called.sort(key=lambda name: not inspect.isfunction(documented_names().get(name)))
    text = _heading(title, "=") + ".. highlight:: python\n\n"
    text += "The examples assume :ref:`a few lines of set-up <set-up>`.\n\n"
    text += "".join(map(_entry, called))
    if results:
        text += _heading("What these return", "-")
        text += "You get these objects from the calls above, and need not import them.\n\n"
    return text + "".join(map(_entry, results))


def _heading(title: str, line: str) -> str:
    return f"{title}\n{line * len(title)}\n\n"


def _entry(name: str) -> str:
    if name in CALLBACKS:  # Their other methods are for the framework to call.
        return f".. autoclass:: {name}\n\n"
    value = documented_names()[name]
    if inspect.isclass(value):
        explained = re.findall(r"^    (\w+): ", inspect.getdoc(value) or "", re.MULTILINE)
        members = [member for member in members_of(value) if member not in explained]
        options = f"   :members: {', '.join(members)}\n   :undoc-members:\n" if members else ""
        return f".. autoclass:: {name}\n{options}\n"
    if callable(value):
        return f".. autofunction:: {name}\n\n"
    return f".. py:data:: {name}\n\n   .. code-block:: text\n\n      {value!r}\n\n"
