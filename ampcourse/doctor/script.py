"""`ampcourse doctor`: run a training script as it is, and find its models and optimizers."""

import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from ampcourse.doctor.conclusions import note_error, write_report
from ampcourse.doctor.hooks import around
from ampcourse.doctor.report import Report
from ampcourse.doctor.watching import LoopExaminer
from ampcourse.numerics.emulation import emulate_gpu
from ampcourse.precision.naming import unwrap


class ScriptError(Exception):
    """The script did not get as far as one step."""


class _Enough(BaseException):
    """Not an Exception, so that the script's own handlers let it through."""


class Visit(NamedTuple):
    report: Report
    crashed: bool
    rank: int | None


class _ScriptExaminer(LoopExaminer):
    def __init__(self, steps: int, every: int) -> None:
        super().__init__(every, deep=True)
        self._last_step = steps
        self._models: list[nn.Module] = []
        self._made: list[Optimizer] = []
        self.rank: int | None = None

    def make_optimizer(
        self, init: Callable[..., None], new: Optimizer, *args: Any, **kw: Any
    ) -> None:
        init(new, *args, **kw)
        self._made.append(new)
        if not self.step:  # What came before is set-up, and tracing it would only cost time.
            self.open_next_step()

    def counts_calls_as_steps(self) -> bool:
        return not self._made

    def module_starts(self, module: nn.Module, inputs: Any) -> None:
        if module not in self.names and self._is_outermost_call():
            self._adopt(unwrap(module))
        super().module_starts(module, inputs)

    def _adopt(self, model: nn.Module) -> None:
        """Transforms and most losses are modules too, but have no weights."""
        if model in self.names or next(model.parameters(), None) is None:
            return
        parts = set(model.modules())
        self._models = [known for known in self._models if known not in parts]
        self.add_model(model, _variable_holding(model) if self._models else "")
        self._models.append(model)
        self.rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else None
        if not self.step:
            self.open_next_step()
        elif self.is_looking:
            self.take_stock(again=True)

    def has_tried_to_update(self, optimizer: Any) -> None:
        super().has_tried_to_update(optimizer)
        # All ranks get here together. Later, one may be validating while the others wait for it.
        if self.rank is not None and self._is_complete and not self._in_backward:
            self.between_steps()

    def between_steps(self) -> None:
        if self.step >= self._last_step:
            raise _Enough


def _variable_holding(model: nn.Module) -> str:
    for frame, _ in traceback.walk_stack(None):
        if not frame.f_globals.get("__name__", "").startswith(("torch.", "ampcourse.")):
            for name, value in {**frame.f_globals, **frame.f_locals}.items():
                if issubclass(type(value), nn.Module) and unwrap(value) is model:
                    return name
    return type(model).__name__


def examine_script(
    script: Path, arguments: Sequence[str], *, steps: int, every: int = 1, emulate: bool = False
) -> Visit:
    examiner = _ScriptExaminer(steps, every)
    error: BaseException | None = None
    with ExitStack() as undo:
        undo.callback(setattr, sys, "argv", sys.argv)
        undo.callback(setattr, sys, "path", sys.path)
        sys.argv, sys.path = [str(script), *arguments], [str(script.resolve().parent), *sys.path]
        if emulate:
            undo.enter_context(emulate_gpu())
        undo.enter_context(around(Optimizer, "__init__", examiner.make_optimizer))
        undo.enter_context(examiner)
        examiner.pause()
        try:
            runpy.run_path(str(script), run_name="__main__")
        except (_Enough, KeyboardInterrupt):
            pass
        except SystemExit as end:
            error = end if end.code else None
        except Exception as raised:
            error = raised
            _print_as_python_would(raised, script)
        examiner.close_step()

    if not examiner.has_seen_the_model:
        how = f"ended with {error!r}" if error else "ended"
        raise ScriptError(
            f"{script} {how} before it called a model with parameters. The doctor sees only this "
            "process: for several ranks, use torchrun -m ampcourse doctor."
        )
    if error:
        note_error(examiner, error)
    return Visit(write_report(examiner, examiner.rank), error is not None, examiner.rank)


def _print_as_python_would(error: Exception, script: Path) -> None:
    trace = error.__traceback__
    while trace and trace.tb_frame.f_code.co_filename != str(script):
        trace = trace.tb_next
    traceback.print_exception(type(error), error, trace)
