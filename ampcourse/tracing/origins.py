"""Follow each inf and NaN from the operation that made it, along the data that it flows into.

Following the data, and not the clock, is what ignores an attention mask: its -inf ends in the
softmax, and never reaches the result.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ampcourse._containers import tensors_in
from ampcourse._torch_internals import OpOverload
from ampcourse.numerics.formats import SIXTEEN_BITS
from ampcourse.tracing.measures import has_only_minus_inf, is_finite, largest, type_name
from ampcourse.tracing.operators import NORMS, WITHOUT_VALUES, describe
from ampcourse.tracing.tensors import floats_in
from ampcourse.tracing.tracer import OperationTracer


@dataclass(frozen=True)
class Origin:
    """The place where an inf or NaN began: in the batch, in a stored tensor, or in an operation."""

    order: int
    kind: Literal["input", "state", "computed"]
    module: str | None
    what: str  # The operation, or the stored tensor's name
    dtype: torch.dtype
    largest_input: float = 0.0
    only_minus_inf: bool = False  # as in a mask
    from_minus_inf: bool = False

    def describe(self) -> str:
        place = {None: "outside the model", "": "in the model's own forward"}.get(
            self.module, f"in {self.module}"
        )
        dtype = type_name(self.dtype)
        if self.kind == "state":
            return f"{self.what} holds inf or NaN"
        if self.kind == "input":
            return f"a {dtype} tensor that is used {place} holds inf or NaN"
        if self.what in ("_to_copy", "copy_"):
            return f"{self.largest_input:.3g} overflowed when it was cast to {dtype} {place}"
        inputs = f"from inputs up to {self.largest_input:.3g}"
        return f"{self.what} gave inf or NaN in {dtype} {place}, {inputs}"


class OriginTracer(OperationTracer):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._order = itertools.count()
        # By storage, so that views and in-place operations need no care.
        self._origins: WeakKeyDictionary[Any, frozenset[Origin]] = WeakKeyDictionary()
        self._read_as_numbers: frozenset[Origin] = frozenset()
        self._stored = {
            tensor.untyped_storage(): tensor_name
            for module, name in self.names.items()
            for tensor_name, tensor in (
                *module.named_parameters(name, False),
                *module.named_buffers(name, False),
            )
            if tensor.layout == torch.strided
        }

    def observe(self, operator: OpOverload, arguments: Any, run: Callable[[], Any]) -> Any:
        name, kind = operator.overloadpacket.__name__, describe(operator).name
        if operator.is_view or operator.namespace == "c10d":
            return run()
        if kind in WITHOUT_VALUES:
            result = run()
            self._origins.update({t.untyped_storage(): frozenset() for t in _floats(result)})
            return result

        inputs = _floats(arguments)
        finite = [tensor for tensor in inputs if is_finite(tensor)]
        sources = self.origins_of(t for t in inputs if not any(t is other for other in finite))
        largest_input = max(map(largest, finite), default=0.0)
        result = run()
        if isinstance(result, float):
            self._read_as_numbers |= sources

        # BatchNorm writes its running statistics without returning them.
        stored = [
            tensor
            for tensor in finite
            if kind in NORMS and tensor.untyped_storage() in self._stored
        ]
        for tensor in (*_floats(result), *stored):
            if is_finite(tensor):
                continue
            origins, masks = sources, has_only_minus_inf(tensor)
            if not sources or (not masks and all(source.only_minus_inf for source in sources)):
                made = Origin(
                    next(self._order),
                    "computed",
                    self.module,
                    name,
                    tensor.dtype,
                    largest_input,
                    masks,
                    bool(sources),
                )
                origins |= {made}
            self._origins[tensor.untyped_storage()] = origins
        return result

    def origins_of(self, nonfinite: Iterable[torch.Tensor]) -> frozenset[Origin]:
        found: frozenset[Origin] = frozenset()
        for tensor in nonfinite:
            storage = tensor.untyped_storage()
            if storage not in self._origins:
                kind: Any = "state" if storage in self._stored else "input"
                what = self._stored.get(storage, "")
                origin = Origin(
                    next(self._order),
                    kind,
                    self.module,
                    what,
                    tensor.dtype,
                    only_minus_inf=has_only_minus_inf(tensor),
                )
                self._origins[storage] = frozenset([origin])
            found |= self._origins[storage]
        return found

    def blame(self, result: Any) -> Origin | None:
        """Return the origin of the inf or NaN in `result`, or in a buffer that this pass wrote."""
        buffers = [b for module in self.names for b in module.buffers(recurse=False)]
        written = [b for b in _floats(buffers) if b.untyped_storage() in self._origins]
        origins = self.origins_of(t for t in (*_floats(result), *written) if not is_finite(t))
        if not origins:  # The result may be a Python number, which has left the tensors behind.
            origins = self._read_as_numbers
        first = min(
            origins, key=lambda o: (o.only_minus_inf, o.from_minus_inf, o.order), default=None
        )
        if first and first.from_minus_inf and first.dtype not in SIXTEEN_BITS:
            # Nothing overflowed there, so this -inf was no harmless mask.
            return min(origins, key=lambda origin: origin.order)
        return first


def _floats(value: Any) -> list[torch.Tensor]:
    """Return the float tensors in any container, such as a model's result."""
    return floats_in(tensors_in(value))
