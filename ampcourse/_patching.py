"""Replace a function or an attribute for a while, where torch offers no hook."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set `owner.name` to `value` for the length of the block."""
    is_own, original = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_own:
            setattr(owner, name, original)
        else:
            delattr(owner, name)


@contextmanager
def around(owner: Any, name: str, handler: Callable[..., Any]) -> Iterator[None]:
    """Make `owner.name(...)` call `handler(original, ...)` for the length of the block."""
    original, is_active = getattr(owner, name), True

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        # Somebody may have kept the replacement, as `from torch.autograd import backward` does.
        return handler(original, *args, **kwargs) if is_active else original(*args, **kwargs)

    # TorchScript, in the releases that have it, compiles the original in its place.
    vars(replacement)["__prepare_scriptable__"] = lambda: original
    try:
        with replaced(owner, name, replacement):
            yield
    finally:
        is_active = False


def wrap_method(owner: Any, name: str, handler: Callable[..., Any]) -> None:
    """Make `owner.name(...)` call `handler(original, ...)` from now on, for this one object."""
    original = getattr(owner, name)
    vars(owner)[name] = functools.update_wrapper(functools.partial(handler, original), original)
