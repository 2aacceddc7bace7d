"""Mixed-precision training in PyTorch: a course, and the helpers that it builds up to.

Public names load on first use, so importing the package neither imports torch nor changes it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ampcourse import data, models, plots
    from ampcourse.numerics.emulation import emulate_gpu
    from ampcourse.numerics.formats import FloatFormat, float_format
    from ampcourse.numerics.ranges import range_stats
    from ampcourse.numerics.rounding import round_to

__version__ = "0.1.0"

__all__ = [
    "FloatFormat",
    "data",
    "emulate_gpu",
    "float_format",
    "models",
    "plots",
    "range_stats",
    "round_to",
]

_HOME_MODULES = {
    "FloatFormat": "numerics.formats",
    "emulate_gpu": "numerics.emulation",
    "float_format": "numerics.formats",
    "range_stats": "numerics.ranges",
    "round_to": "numerics.rounding",
}


def __getattr__(name: str) -> Any:
    if name in _HOME_MODULES:
        return getattr(import_module(f"{__name__}.{_HOME_MODULES[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
