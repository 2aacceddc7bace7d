"""Be told of backward passes and of a scaler's calls, for which torch has no hooks."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def around(owner: Any, name: str, handler: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile `owner.name(...)` is `handler(original, ...)`."""
    original, is_active = getattr(owner, name), True

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        # Somebody may have kept the replacement, as `from torch.autograd import backward` does.
        return handler(original, *args, **kwargs) if is_active else original(*args, **kwargs)

    setattr(owner, name, replacement)
    try:
        yield
    finally:
        is_active = False
        setattr(owner, name, original)
