"""Send a notebook's or a script's code to a process that never ran that notebook or script."""

import functools
import io
import pickle
import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle

_CACHED_FUNCTION = type(functools.cache(len))


class CannotSendError(TypeError):
    def __init__(self, cause: Exception) -> None:
        super().__init__(
            f"The function cannot be sent to the ranks ({cause}). It, its arguments and the "
            "global variables that it uses all have to be picklable. Open files and locks are "
            "not: make those inside the function."
        )


class _Packer(cloudpickle.Pickler):
    """Pickles the sender's own code by value.

    cloudpickle copies what `__main__` defines, except for functions behind functools.cache.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.own_classes: list[type] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ == "__main__":
            self.own_classes.append(value)
        elif isinstance(value, _CACHED_FUNCTION) and value.__module__ == "__main__":
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    return functools.lru_cache(**parameters)(function)


def pack(value: Any) -> bytes:
    file = io.BytesIO()
    packer = _Packer(file)
    try:
        packer.dump(value)
        packer.dump(list(packer.own_classes))
    except Exception as error:
        raise CannotSendError(error) from error
    return file.getvalue()


def unpack(content: bytes) -> Any:
    """Unpickle what was sent, and put the sender's classes into `__main__`.

    That is where `all_gather_object` looks them up.
    """
    unpacker = pickle.Unpickler(io.BytesIO(content))
    value = unpacker.load()
    for own_class in unpacker.load():
        if own_class.__qualname__ == own_class.__name__:
            setattr(sys.modules["__main__"], own_class.__name__, own_class)
    return value


def send_own_code_by_value() -> None:
    """Make multiprocessing pickle the classes and functions of `__main__` by value.

    A rank's spawned DataLoader workers have no script to find its classes and functions in.
    """

    def reducer_override(_: Any, value: Any) -> Any:
        is_code = isinstance(value, type | FunctionType) and value.__module__ == "__main__"
        return (unpack, (pack(value),)) if is_code else NotImplemented

    ForkingPickler.reducer_override = reducer_override  # type: ignore[assignment]


def working_folder() -> Path:
    """The present one, or the home folder if it has been deleted: a process needs one."""
    try:
        return Path.cwd()
    except FileNotFoundError:
        return Path.home()


def imported_own_files() -> dict[str, Path]:
    """The files of the imported modules that are not installed, by the module's name."""
    here, found = working_folder(), {}
    for name, module in list(sys.modules.items()):
        # Asking a lazy module for an attribute that it lacks would make it load.
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and not file.startswith((sys.prefix, sys.base_prefix)):
            found[name] = here / file
    return found


def search_path() -> list[Path]:
    """sys.path, and where earlier imports came from, which os.chdir may have put out of reach."""
    here = working_folder()
    folders = [(here / entry).resolve() for entry in sys.path]
    for name, file in imported_own_files().items():
        home = file.parent if file.stem == "__init__" else file
        if home.stem == name:
            folders.append(home.parent)
    return list(dict.fromkeys(folders))
