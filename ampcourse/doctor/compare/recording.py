"""What is kept of a run: its losses, and the same few elements of each tensor."""

from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ampcourse._torch_internals import without_dispatch_modes, without_function_modes
from ampcourse.doctor.compare.thresholds import LIMITS
from ampcourse.tracing.tf32 import Switch

Values = NDArray[np.float32]


class Slot(NamedTuple):
    name: str  # Of a weight or a buffer
    state: str = ""  # The key, for the optimizer's state of that weight


class Gradient(NamedTuple):
    zeros: float  # As a share of its elements
    median: float  # Of the magnitudes of the others


class Sample(NamedTuple):
    values: Values
    dtype: torch.dtype  # What the tensor is stored in between steps
    gradient: Gradient | None = None  # That of its last update


@dataclass
class Step:
    loss: float = 0.0
    inputs: Values = field(default_factory=lambda: sample())
    outputs: Values = field(default_factory=lambda: sample())
    stored: dict[Slot, Sample] = field(default_factory=dict)  # After the update, in some steps
    #: The backward passes whose overflow made it skip an update, by number, and a weight of each
    overflows: dict[int, str] = field(default_factory=dict)
    random_state: bytes = b""


class Pass(NamedTuple):
    """One of the first backward passes, without the loss scale."""

    step: int
    loss: float
    is_finite: bool  # The gradients, all of them
    gradients: list[tuple[str, Values]]
    outputs: dict[str, Values]  # Of each module, if they were probed


@dataclass
class Recording:
    initial: dict[Slot, Sample] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    types: set[torch.dtype] = field(default_factory=set)  # The 16-bit ones that it asked for
    passes: list[Pass] = field(default_factory=list)
    compiles: bool = False
    tf32: set[Switch] = field(default_factory=set)  # What allowed it in some product
    updates_under_autocast: bool = False
    failure: str = ""  # Completes "The run ..."

    def stored_after(self, step: int) -> dict[Slot, Sample]:
        return self.steps[step - 1].stored if step else self.initial


class Runs(NamedTuple):
    written: Recording
    wide: Recording  # In fp32
    control: Recording  # In fp32, but for products that are rounded


def is_readable(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_nested)


def sample(*tensors: torch.Tensor) -> Values:
    parts = [np.empty(0, np.float32)]
    with without_dispatch_modes(), without_function_modes():
        for tensor in filter(is_readable, tensors):
            positions = torch.from_numpy(_positions(tensor.numel())).to(tensor.device)
            parts.append(tensor.detach().reshape(-1)[positions].float().cpu().numpy())
    return np.concatenate(parts)


@cache
def _positions(size: int) -> NDArray[np.int64]:
    return np.random.default_rng(0).choice(size, min(size, LIMITS.sample_size), replace=False)
