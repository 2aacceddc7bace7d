"""The types in which each layer really gets, computes and returns its values."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ampcourse._containers import tensors_in
from ampcourse._tables import as_text
from ampcourse._torch_internals import OpOverload
from ampcourse.precision.plans import precision_plan
from ampcourse.tracing.operators import CASTS, VIEWS, describe
from ampcourse.tracing.snapshot import Snapshot
from ampcourse.tracing.tracer import OperationTracer


@dataclass
class LayerTypes:
    """One row of the precision table: a layer's float types, in the order of their first use.

    Attributes:
        name: The layer's name in the model.
        kind: The name of its class.
        setting: The type that `set_precision` has given it, or None.
        input: The types that it received.
        compute: The types in which its operations ran.
        output: The types that it returned.
    """

    name: str
    kind: str
    setting: torch.dtype | None
    input: list[torch.dtype] = field(default_factory=list)
    compute: list[torch.dtype] = field(default_factory=list)
    output: list[torch.dtype] = field(default_factory=list)


class PrecisionTable(dict[str, LayerTypes]):
    """The layers by name, in the order of their first call. It prints as a table."""

    def __repr__(self) -> str:
        def text(dtypes: list[Any]) -> str:
            return ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes if dtype) or "-"

        rows = [("layer", "class", "set to", "input", "compute", "output")]
        for layer in self.values():
            types = ([layer.setting], layer.input, layer.compute, layer.output)
            rows.append((layer.name or "(model)", layer.kind, *map(text, types)))  # type: ignore[arg-type]
        return as_text(rows)


def precision_table(model: nn.Module, *args: Any, **kwargs: Any) -> PrecisionTable:
    """Call `model(*args, **kwargs)` once, under the caller's autocast, and note the types.

    It lists the modules that compute something themselves or have a setting. Buffers and random
    state stay as they were.

    Args:
        model: The whole model. It may be wrapped, compiled or in DDP.
        args: Its positional arguments.
        kwargs: Its keyword arguments.

    Example:
        >>> with torch.autocast("cpu", torch.bfloat16):
        ...     print(ampcourse.precision_table(model, images))
    """
    tracer, snapshot = _TypeTracer(model), Snapshot(model)
    with ExitStack() as undo:
        undo.callback(snapshot.restore)
        for module, name in tracer.names.items():
            before, after = tracer.hooks_for(name)
            undo.enter_context(
                module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
            )
            undo.enter_context(module.register_forward_hook(after))
        with tracer:
            model(*args, **kwargs)
    return PrecisionTable({n: row for n, row in tracer.rows.items() if row.compute or row.setting})


class _TypeTracer(OperationTracer):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.rows: dict[str, LayerTypes] = {}
        self._plan = precision_plan(model)

    def hooks_for(self, name: str) -> tuple[Callable[..., None], Callable[..., None]]:
        def before(module: nn.Module, args: Any, kwargs: Any) -> None:
            row = LayerTypes(name, type(module).__name__, self._plan.get(name))
            _note(self.rows.setdefault(name, row).input, tensors_in((args, kwargs)))

        return before, lambda _, __, output: _note(self.rows[name].output, tensors_in(output))

    def observe(self, operator: OpOverload, arguments: Any, run: Callable[[], Any]) -> Any:
        result = run()
        # The first result is an operation's main one.
        computes = not operator.is_view and describe(operator).name not in CASTS | VIEWS | {"clone"}
        if computes and self.module in self.rows and tensors_in(arguments):
            _note(self.rows[self.module].compute, tensors_in(result)[:1])
        return result


def _note(seen: list[torch.dtype], tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.dtype not in seen:
            seen.append(tensor.dtype)
