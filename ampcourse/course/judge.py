"""Run one exercise's check on an answer, and turn whatever happens into a verdict."""

import functools
import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ampcourse._torch_internals import takes_the_default_device
from ampcourse.course.catalog import find_exercise
from ampcourse.course.checking import Answer, CannotCheckError, Check, WrongAnswerError, seed
from ampcourse.course.verdict import State, Verdict
from ampcourse.emulation.switch import emulate_gpu
from ampcourse.tracing.snapshot import RandomState

_TORCH_FOLDER = str(Path(torch.__file__).parent)
_LIBRARY_FOLDERS = (Path(torch.__file__).parent.parent, Path(__file__).parents[1])
_STANDARD_LIBRARY = Path(traceback.__file__).parent
_LONGEST_ERROR = 300
_ONLY_ON_THE_CPU = (
    'This works on the CPU only. Have you written "cpu" into it, or made a tensor with no device? '
    "Take the device from one of its arguments, as in `x.device`."
)


def find_check(exercise_id: str) -> Check:
    lesson, _ = find_exercise(exercise_id)
    module = import_module(f"ampcourse.course.exercises.{lesson.topic}")
    return module.CHECKS[exercise_id]


def judge(exercise_id: str, answer: Any) -> Verdict:
    if not callable(answer):
        return Verdict(
            State.WRONG,
            f"`{exercise_id}` is of type {type(answer).__name__}, not a function or a class. "
            "Has another cell reused its name?",
        )
    found = find_check(exercise_id)
    verdict = _run(found, exercise_id, answer, "cpu")
    if verdict.state is State.RIGHT and found.also_on_a_gpu:
        verdict = _run(found, exercise_id, answer, "cuda")
        if verdict.state is State.WRONG:
            return Verdict(State.WRONG, f"{_ONLY_ON_THE_CPU} On a GPU: {verdict.message}")
    return verdict


def _run(check: Check, exercise_id: str, answer: Any, device: str) -> Verdict:
    calls: list[str] = []
    try:
        with _known_conditions(device), _as_the_notebooks_device(answer, device):
            noted = _noting_calls(answer, calls) if inspect.isfunction(answer) else answer
            figures = check.run(noted)
    except WrongAnswerError as mistake:
        return Verdict(State.WRONG, str(mistake))
    except CannotCheckError as obstacle:
        return Verdict(State.NOT_CHECKED, str(obstacle))
    except (Exception, SystemExit) as error:
        return _verdict_on_error(error, f" in {exercise_id}({calls[-1]})" if calls else "")
    return Verdict(State.RIGHT, figures or "")


def _noting_calls(function: Answer, calls: list[str]) -> Answer:
    """Wrap the answer to record its calls, so that a crash can say which input caused it."""

    def brief(value: object) -> str:
        if isinstance(value, torch.Tensor):
            return f"<{str(value.dtype).removeprefix('torch.')} {tuple(value.shape)}>"
        plain = isinstance(value, int | float | str | torch.dtype)
        return repr(value) if plain else f"<{type(value).__name__}>"

    @functools.wraps(function)
    def noted(*args: Any, **kwargs: Any) -> Any:
        calls.append(
            ", ".join([*map(brief, args), *(f"{k}={brief(v)}" for k, v in kwargs.items())])
        )
        return function(*args, **kwargs)

    return noted


class _AnswersMakeCpuTensors(TorchFunctionMode):
    """Puts an answer's new tensors on the CPU unless it names a device, as in a notebook.

    The check's own new tensors stay on the GPU.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        has_a_source = any(map(torch.is_tensor, args[:1]))  # Then the copy stays where that is.
        is_placeless = takes_the_default_device(func) and kwargs.get("device") is None
        if is_placeless and not has_a_source and not _is_library(_caller()):
            kwargs = kwargs | {"device": "cpu"}
        return func(*args, **kwargs)


def _caller() -> str:
    """The file of the code that has called torch, past any modes that hand the call on."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1)))
    files = (code.co_filename for code in codes if code.co_name != "__torch_function__")
    return next(name for name in files if not name.startswith(_TORCH_FOLDER))


@contextmanager
def _known_conditions(device: str) -> Iterator[None]:
    """Shield the check from the notebook's settings, and the notebook from the check's."""
    with ExitStack() as stack:
        stack.callback(RandomState().restore)
        stack.enter_context(emulate_gpu(cuda=device == "cuda"))
        stack.enter_context(torch.enable_grad())
        # Autocast keeps its casts of the weights until the outermost block ends, which is this one.
        # With the cache on, every step in a check would see the weights of the first.
        stack.enter_context(torch.autocast(device, torch.float16, False, cache_enabled=False))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        if torch.get_default_device().type != device:
            stack.enter_context(torch.device(device))
        if device != "cpu":
            stack.enter_context(_AnswersMakeCpuTensors())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        seed(0)
        yield


@contextmanager
def _as_the_notebooks_device(answer: Any, device: str) -> Iterator[None]:
    """Set the notebook's `device` to that of the check's tensors, since an answer may use it."""
    parts = vars(answer).values() if inspect.isclass(answer) else [answer]
    functions = (inspect.unwrap(part) for part in parts if inspect.isfunction(part))
    names = next((getattr(function, "__globals__", {}) for function in functions), {})
    if not isinstance(own := names.get("device"), torch.device):
        yield
        return
    names["device"] = torch.device(device)
    try:
        yield
    finally:
        names["device"] = own


def _verdict_on_error(error: BaseException, in_call: str) -> Verdict:
    frames = traceback.extract_tb(error.__traceback__)
    own_frames = [frame for frame in frames if not _is_library(frame.filename)]
    # Torch raises NotImplementedError too, for a missing kernel, but never without a message.
    if type(error) is NotImplementedError and not error.args and own_frames:
        return Verdict(
            State.NOT_ATTEMPTED,
            f"`{own_frames[-1].name}` still raises NotImplementedError. Replace that line with "
            "your code, and run its cell again.",
        )
    problem = f"{type(error).__name__}: {' '.join(str(error).split())}"[:_LONGEST_ERROR]
    if not own_frames:
        return Verdict(
            State.WRONG,
            f"The check could not use your answer ({problem}). Compare its arguments and its "
            "result with the docstring.",
        )
    where = own_frames[-1]
    line = f": {where.line}" if where.line else ""
    return Verdict(
        State.WRONG,
        f"Your code raised {problem}\nThis happened{in_call} at line {where.lineno}{line}",
    )


def _is_library(file_name: str) -> bool:
    if file_name.startswith("<frozen "):
        return True
    return any(Path(file_name).is_relative_to(f) for f in (*_LIBRARY_FOLDERS, _STANDARD_LIBRARY))
