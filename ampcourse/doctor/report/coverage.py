"""What ran in a run, and what of it the doctor could not see."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from ampcourse._containers import tensors_in
from ampcourse.tracing.measures import type_name
from ampcourse.tracing.operations import Operation
from ampcourse.tracing.operators import CASTS, EXACT
from ampcourse.tracing.tensors import hidden_kind, is_narrow_type


@dataclass(frozen=True, repr=False)
class Coverage:
    """What a report rests on.

    `operations` counts those that were examined, by the type of their result. `loss_scale` is the
    latest one, or None if the loss was not scaled. `unseen` has a sentence for each part that could
    not be examined, and `replaced` for each request for 16 bits that torch or a framework dropped.
    Casting or moving values does not count for `computed_in_16_bits`.
    """

    operations: dict[str, int] = field(default_factory=dict)
    scaler_active: bool = False
    loss_scale: float | None = None
    unseen: tuple[str, ...] = ()
    replaced: tuple[str, ...] = ()
    computed_in_16_bits: bool = False

    @property
    def used_16_bits(self) -> bool:
        return any(name not in ("float32", "float64") for name in self.operations)

    def sentences(self) -> list[str]:
        counts = ", ".join(f"{count:,} in {name}" for name, count in self.operations.items())
        if self.scaler_active:
            scaler = "A loss scaler was active"
            scaler += f", last at {self.loss_scale:g}." if self.loss_scale else "."
        elif self.loss_scale:
            scaler = (
                f"No loss scaler was active, but the loss was multiplied by {self.loss_scale:g}."
            )
        else:
            scaler = "No loss scaler was active."
        unseen = [f"Not seen: {text}" for text in self.unseen]
        return [f"Operations: {counts or 'none'}. {scaler}", *unseen]

    def __repr__(self) -> str:
        return "\n".join(self.sentences())

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {
            "operations": dict(self.operations),
            "unseen": list(self.unseen),
            "replaced": list(self.replaced),
        }


class Tally:
    """Counts operations while a run goes on."""

    def __init__(self) -> None:
        self.types: Counter[torch.dtype] = Counter()
        self.has_computed_in_16_bits = False
        self.devices: set[str] = set()  # Those of the model and its inputs, when it was called
        self._hidden: Counter[str] = Counter()
        self._unrepeated: Counter[str] = Counter()
        self._other_gaps: dict[str, None] = {}

    def count(self, operation: Operation, outputs: list[torch.Tensor]) -> None:
        for output in outputs:
            if output.is_floating_point():
                self.types[output.dtype] += 1
                if not self.has_computed_in_16_bits and is_narrow_type(output.dtype):
                    self.has_computed_in_16_bits = operation.name not in EXACT | CASTS
                return

    def count_hidden(self, operation: Operation) -> None:
        tensors = tensors_in(operation.arguments)
        if kind := next(filter(None, map(hidden_kind, tensors)), None):
            self._hidden[kind] += 1

    @property
    def narrow_operations(self) -> int:
        return sum(count for dtype, count in self.types.items() if is_narrow_type(dtype))

    def could_not_repeat(self, operator_name: str) -> None:
        self._unrepeated[operator_name] += 1

    def missed(self, sentence: str) -> None:
        self._other_gaps[sentence] = None

    def operations(self) -> dict[str, int]:
        return {type_name(dtype): count for dtype, count in self.types.most_common()}

    def unseen(self) -> list[str]:
        gaps = [
            f"The values of {kind}, in {count:,} of the operations."
            for kind, count in self._hidden.items()
        ]
        if self._unrepeated:
            names = ", ".join(self._unrepeated)
            gaps.append(f"The rounding inside {names}, which could not be run again in float32.")
        return [*gaps, *self._other_gaps]
