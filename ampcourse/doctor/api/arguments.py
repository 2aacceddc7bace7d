"""Check what `diagnose` and `watch` are given, before any step runs."""

from typing import Any

from torch.amp import GradScaler
from torch.optim import Optimizer

from ampcourse.precision.naming import unwrap


def checked_setup(model: Any, optimizer: Any, scaler: Any) -> list[Optimizer]:
    """Returns the optimizers as a list."""
    unwrap(model)
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    for each in optimizers if optimizer is not None else []:
        if not isinstance(each, Optimizer):
            raise TypeError(
                f"optimizer is a {type(each).__name__}. Give a torch optimizer, a list of them, "
                "or None for inference."
            )
    if not (scaler is None or isinstance(scaler, GradScaler)):
        raise TypeError(f"scaler is a {type(scaler).__name__}. Give a GradScaler, or None.")
    return [] if optimizer is None else optimizers


def require_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} is {value!r}. Use a whole number, 1 or more.")
