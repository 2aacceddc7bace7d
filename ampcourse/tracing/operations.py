"""One call of an operator, and how to run it again in fp32."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ampcourse._containers import map_tensors, tensors_in
from ampcourse.tracing.operators import COLLECTIVES, PRODUCTS, UNIFORM_DRAWS, Operator
from ampcourse.tracing.sites import Site
from ampcourse.tracing.tensors import floats_in, hidden_kind, is_narrow, is_narrow_type, widened
from ampcourse.tracing.tf32 import Switch, tf32_switch, without_tf32


@dataclass(slots=True)
class Operation:
    """One call of an operator. `before` has the earlier values of the tensors it wrote, by id."""

    operator: Operator
    arguments: dict[str, Any]
    site: Site
    result: Any = None
    before: dict[int, torch.Tensor] = field(default_factory=dict)
    tf32: Switch | None = None  # What let it read fp32 operands as TF32
    _reads: list[torch.Tensor] | None = field(default=None, init=False)

    @property
    def name(self) -> str:
        return self.operator.name

    def written(self) -> list[torch.Tensor]:
        writes = self.operator.writes
        return tensors_in([self.arguments.get(name) for name in writes]) if writes else []

    def reads(self) -> list[torch.Tensor]:
        """Return the float tensors that flow into the result.

        Call this only while the operation is examined, since memory may be freed after it was
        recorded.
        """
        if self._reads is None:
            unread = self.operator.unread
            if self.name in PRODUCTS and self.arguments.get("beta") == 0:
                unread += ("self",)  # Attention code passes fresh memory for this term.
            given = [value for name, value in self.arguments.items() if name not in unread]
            self._reads = floats_in(tensors_in(given))
        return self._reads

    def outputs(self) -> list[torch.Tensor]:
        if not self.operator.writes:
            return tensors_in(self.result)
        written = self.written()
        fresh = [t for t in tensors_in(self.result) if not any(t is w for w in written)]
        return fresh + written

    def values(self) -> list[torch.Tensor]:
        """The outputs in which inf or NaN would mean something."""
        padded = self.operator.padded_output
        if padded is None and not self.operator.writes:
            return floats_in(self.result if type(self.result) is tuple else [self.result])
        return floats_in([t for place, t in enumerate(self.outputs()) if place != padded])

    def earlier(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.before.get(id(tensor), tensor)

    def constants(self) -> list[float]:
        listed = [v for value in self.arguments.values() if isinstance(value, list) for v in value]
        return [value for value in (*self.arguments.values(), *listed) if isinstance(value, float)]

    def has_infinite_constant(self) -> bool:
        return any(map(math.isinf, self.constants()))

    def wait(self) -> None:
        """Wait for a collective, which returns before it has written its result."""
        if self.operator.is_between_ranks and self.name in COLLECTIVES:
            work: Any = self.result[-1] if isinstance(self.result, tuple) else self.result
            if hasattr(work, "wait"):
                work.wait()

    def parts(self) -> Iterator["Operation"]:
        """Yield one operation for each tensor of a foreach call, so that each is judged alone."""
        if not self.operator.is_on_lists:
            yield self
            return
        count = len(next(v for v in self.arguments.values() if isinstance(v, list | tuple)))

        def part(value: Any, index: int) -> Any:
            is_list = isinstance(value, list | tuple) and len(value) == count
            return [value[index]] if is_list else value

        for index in range(count):
            arguments = {name: part(value, index) for name, value in self.arguments.items()}
            result = part(self.result, index)
            yield Operation(self.operator, arguments, self.site, result, self.before)

    def in_fp32(
        self, value_of: Callable[[torch.Tensor], torch.Tensor | None] = lambda _: None
    ) -> list[torch.Tensor] | None:
        """Returns the outputs without 16 bits or TF32, or None if this call cannot be run again.

        `value_of` may give other values for a tensor argument. No real tensor is changed.
        """
        if any(map(hidden_kind, tensors_in(self.arguments))):
            return None
        written = self.written()

        def wide_value(tensor: torch.Tensor) -> torch.Tensor:
            given = value_of(tensor)
            value = widened(self.earlier(tensor)) if given is None else given
            is_written = any(tensor is other for other in written)
            return value.clone() if is_written else value

        try:
            arguments = {
                name: map_tensors(wide_value, _widened_option(name, value))
                for name, value in self.arguments.items()
            }
            result = self._repeat(arguments)
        except (RuntimeError, TypeError, IndexError, ValueError) as error:
            if _is_out_of_memory(error):
                raise
            return None  # Such as flash attention, which has no fp32 kernel.
        if result is NotImplemented:
            return None
        outputs = Operation(self.operator, arguments, self.site, result).outputs()
        return outputs if len(outputs) == len(self.outputs()) else None

    def runs_in_fp32(self) -> bool:
        """Whether an operation that has raised an error works in fp32."""
        given = self.arguments.items()
        arguments = {n: map_tensors(lambda t: widened(t).clone(), v) for n, v in given}
        try:
            self.operator.overload(**arguments)
        except Exception:
            return False
        return True

    def _repeat(self, given: dict[str, Any]) -> Any:
        if self.name == "native_dropout" and given["train"] is not False:
            kept = self.result[1]
            return given["input"] * kept / (1 - given["p"]), kept
        if self.name == "cudnn_batch_norm_backward":  # Torch's own needs no scratch memory.
            names = ["grad_output", "input", "weight", "running_mean", "running_var"]
            names += ["save_mean", "save_var"]
            backward = torch.ops.aten.native_batch_norm_backward
            return backward(*map(given.get, names), True, given["epsilon"], [True] * 3)
        if self.name == "_scaled_mm":  # It takes only fp8, with a scale for each operand.
            left, right = given["self"] * given["scale_a"], given["mat2"] * given["scale_b"]
            product = without_tf32(torch.mm, {"input": left, "mat2": right})
            return product if given.get("bias") is None else product + given["bias"]
        if self.name in UNIFORM_DRAWS and is_narrow(drawn := self.outputs()[0]):
            # The draw cannot be repeated. But in fp32 it would hardly ever be exactly zero.
            values = drawn.float().where(
                drawn != 0, torch.finfo(drawn.dtype).eps / 4 * given.get("to", 1)
            )
            return given["self"].copy_(values) if self.operator.writes else values
        if not self.operator.can_be_repeated or self._draws_random_numbers():
            return NotImplemented
        if tf32_switch(self.name, given):
            return without_tf32(self.operator.overload, given)
        return self.operator.overload(**given)

    def _draws_random_numbers(self) -> bool:
        if not self.operator.is_random:
            return False
        rate = next((p for p in self.operator.parameters if p in ("dropout_p", "dropout")), None)
        return rate is None or bool(self.arguments.get(rate))


def _is_out_of_memory(error: Exception) -> bool:
    """Whether an error means that memory ran out. On the CPU that is a plain RuntimeError."""
    signs = ("CPUAllocator", "bad_alloc")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def _widened_option(name: str, value: Any) -> Any:
    if isinstance(value, torch.dtype) and is_narrow_type(value):
        return torch.float32
    return False if name == "half_to_float" else value
