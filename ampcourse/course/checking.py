"""What checks are written with."""

import dis
import inspect
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch

from ampcourse.course.catalog import Exercise
from ampcourse.course.verdict import SEED_VARIABLE

Answer = Callable[..., Any]
# It raises for a wrong answer. For a right one it may return what it has measured, as a sentence.
Judging = Callable[[Answer], str | None]

_READY_MADE = (
    *("initialize", "scale_loss", "convert_to_torch_amp", "SupervisedRunner", "Guard"),
    *("TorchAMPModel", "TorchAMPLoss", "TorchAMPOptimizer", "half_with_float_norms"),
    *("MasterWeights", "KahanUpdates", "StochasticUpdates", "set_precision"),
)


class WrongAnswerError(Exception):
    """Raised by a check for a wrong answer. The message says what is wrong and, if known, why."""


class CannotCheckError(Exception):
    """The machine lacks something that the check needs, whatever the answer is."""


@dataclass(frozen=True)
class Check:
    exercise: Exercise
    run: Judging
    hints: tuple[str, ...]
    also_on_a_gpu: bool = False


class Checks(dict[str, Check]):
    """One lesson's checks by exercise id. `also_on_a_gpu` asks that of all of them."""

    def __init__(self, *, also_on_a_gpu: bool = False) -> None:
        self._also_on_a_gpu = also_on_a_gpu

    def add(
        self, exercise: Exercise, *hints: str, also_on_a_gpu: bool = False
    ) -> Callable[[Judging], Check]:
        """Declare an exercise and its hints, and make the decorated function its check.

        With `also_on_a_gpu`, the check runs a second time on the stand-in GPU. Ask for that if
        the answer has to name a device.
        """

        def register(run: Judging) -> Check:
            self[exercise.id] = Check(exercise, run, hints, also_on_a_gpu or self._also_on_a_gpu)
            return self[exercise.id]

        return register


@contextmanager
def recording_saved_tensors() -> Iterator[list[torch.Tensor]]:
    """Yield a list that collects every tensor which autograd saves for the backward pass."""
    saved: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield saved


def device_type() -> str:
    """Return the check's device type: "cpu", or "cuda" in the second run of `also_on_a_gpu`."""
    return torch.get_default_device().type


def seed(number: int) -> None:
    """Seed the CPU alone. torch.manual_seed would also disturb the notebook's GPU."""
    torch.default_generator.manual_seed(number + teachers_offset())


def teachers_offset() -> int:
    """Return what is added to each seed. It is 0 unless `grade --seed` asks for unseen inputs."""
    return 1000 * int(os.environ.get(SEED_VARIABLE, 0))


def seeds(count: int) -> Iterator[int]:
    for number in range(count):
        seed(number)
        yield number


def require(condition: object, message: str) -> None:
    if not condition:
        raise WrongAnswerError(message)


def describe(value: object) -> str:
    if value is None:
        return "None (is a `return` missing?)"
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return f"a value of type {type(value).__name__}"


def as_number(value: Any, what: str = "The result") -> float:
    """Accept a Python number or a tensor of one element."""
    one_element = isinstance(value, torch.Tensor) and value.numel() == 1
    require(
        one_element or isinstance(value, numbers.Real),
        f"{what} should be a number, but is {describe(value)}.",
    )
    return float(value.item() if one_element else value)


def as_tensor(value: Any, what: str = "The result") -> torch.Tensor:
    require(
        isinstance(value, torch.Tensor), f"{what} should be a tensor, but is {describe(value)}."
    )
    return value


def as_tensor_of(value: Any, what: str, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    require(
        as_tensor(value, what).dtype == dtype and value.shape == shape,
        f"{what} should be {dtype} of shape {tuple(shape)}, but is {describe(value)}.",
    )
    return value


def as_tuple(value: Any, *names: str) -> tuple[Any, ...]:
    require(
        isinstance(value, tuple | list) and len(value) == len(names),
        f"The result should be ({', '.join(names)}), but is {describe(value)}.",
    )
    return tuple(value)


def as_flag(value: Any) -> bool:
    require(
        isinstance(value, bool) or getattr(value, "dtype", None) == torch.bool,
        f"The result should be True or False, but is {describe(value)}.",
    )
    return bool(value)


def joined(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    """A copy of all elements in one float64 vector."""
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])


def close(actual: Any, expected: Any, rtol: float = 1e-6, atol: float = 0.0) -> bool:
    """Whether two numbers or tensors agree in shape and value. NaN agrees with NaN."""
    a, b = (torch.as_tensor(value, dtype=torch.float64) for value in (actual, expected))
    return a.shape == b.shape and torch.allclose(a, b, rtol, atol, equal_nan=True)


def expect(
    actual: Any,
    expected: Any,
    problem: str,
    mistakes: Mapping[str, Any] | None = None,
    otherwise: str = "",
    *,
    rtol: float = 1e-6,
    atol: float = 0.0,
) -> None:
    """Require `actual` to be `expected`, and say `problem` if it is not.

    `mistakes` maps the explanation of each known misconception to the value that it would give.
    `otherwise` is the advice for a value that matches none of them.
    """
    if close(actual, expected, rtol, atol):
        return
    for explanation, value in (mistakes or {}).items():
        require(not close(actual, value, rtol, atol), f"{problem} {explanation}".strip())
    raise WrongAnswerError(f"{problem} {otherwise}".strip())


def forbid(answer: Answer, *names: str) -> None:
    """Refuse an answer that uses the feature which the exercise asks the learner to rebuild.

    That includes a function's form as a layer, such as LogSoftmax, and our own ready-made recipes.
    """
    layers = [name.title().replace("_", "") for name in names]
    if used := names_used(answer, *names, *layers, *_READY_MADE):
        raise WrongAnswerError(
            f"Your answer uses `{used[0]}`, which does the exercise for you. Build it yourself."
        )


def names_used(answer: Answer, *names: str) -> list[str]:
    """Return those of `names` that the answer uses, directly or through the learner's helpers."""
    return sorted(_outside_names(answer, set()) & set(names))


def _outside_names(value: Any, seen: set[int]) -> set[str]:
    """The names of other people's code that `value` reaches, through the learner's helpers too."""
    if id(value) in seen or not callable(value):
        return set()
    seen.add(id(value))
    home = str(getattr(value, "__module__", None) or "torch")
    if home.partition(".")[0] in ("torch", "ampcourse", "builtins", "numpy", "math"):
        return {getattr(value, "__name__", "")}
    value = inspect.unwrap(value)
    names: set[str] = set()
    reached: list[Any] = []
    if inspect.isclass(value):
        reached = [*value.__bases__, *vars(value).values()]
    elif inspect.isfunction(value):
        for instruction in _instructions(value.__code__):
            if instruction.opname == "LOAD_GLOBAL":
                reached.append(value.__globals__.get(instruction.argval))
            elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"):
                names.add(instruction.argval)
    else:
        reached = [getattr(value, "func", None)]  # functools.partial
    names = names.union(*(_outside_names(item, seen) for item in reached))
    # A learner's own method may have any name.
    return names - vars(value).keys() if inspect.isclass(value) else names


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
