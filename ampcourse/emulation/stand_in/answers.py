"""Put our answers in the place of torch's functions and classes."""

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from ampcourse._patching import around, replaced


def answer_for(undo: ExitStack, package: Any, answers: Mapping[str, Any]) -> None:
    """Replace a package's functions by these answers, leaving out names that it does not have.

    Each is also replaced in the package's own modules that have defined or imported it.
    """
    prefix = f"{package.__name__}."
    parts = [module for name, module in list(sys.modules.items()) if name.startswith(prefix)]
    for name, answer in answers.items():
        if (original := getattr(package, name, None)) is None:
            continue
        for owner in (package, *(part for part in parts if vars(part).get(name) is original)):
            if isinstance(answer, type):
                undo.enter_context(replaced(owner, name, answer))
            else:
                undo.enter_context(around(owner, name, instead(answer)))


def instead(answer: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, /, *args, **kwargs: answer(*args, **kwargs)


def always(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


do_nothing = always(None)
