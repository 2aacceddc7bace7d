"""Count what runs, and what of it the doctor cannot see."""

from collections import Counter

import torch

from ampcourse._containers import tensors_in
from ampcourse.tracing.measures import type_name
from ampcourse.tracing.operations import Operation
from ampcourse.tracing.operators import CASTS, EXACT
from ampcourse.tracing.tensors import hidden_kind, is_narrow_type
from ampcourse.tracing.tf32 import Switch

COMPILED_KERNELS = (
    "The kernels of torch.compile, whose code ran eagerly instead. The command's --compare also "
    "runs it compiled."
)


class Tally:
    def __init__(self) -> None:
        self.types: Counter[torch.dtype] = Counter()
        self.has_computed_in_16_bits = False
        self.tf32: Counter[Switch] = Counter()
        self.devices: set[str] = set()  # Those of the model and its inputs, when it was called
        self._hidden: Counter[str] = Counter()
        self._unrepeated: Counter[str] = Counter()
        self._other_gaps: dict[str, None] = {}

    def count(self, operation: Operation, outputs: list[torch.Tensor]) -> None:
        if operation.tf32:
            self.tf32[operation.tf32] += 1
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
