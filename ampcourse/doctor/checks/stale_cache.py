"""The forward pass reads autocast's 16-bit copy of a weight that has changed since."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from typing_extensions import override

from ampcourse._torch_internals import count_open_autocast_blocks
from ampcourse.doctor.checks.base import Check, Outcomes
from ampcourse.doctor.evidence import Cause, Evidence, Fact, Harm, Severity
from ampcourse.doctor.loop.listener import Update
from ampcourse.doctor.run import RunView
from ampcourse.tracing.measures import share
from ampcourse.tracing.operations import Operation
from ampcourse.tracing.tensors import is_narrow

_REMEDY = Fact(
    "End the autocast block before the weights change: put it around each forward pass, and not "
    "around the loop. Or give every block cache_enabled=False."
)


class StaleCache(Check):
    hears_light_looks = True

    def __init__(self, run: RunView) -> None:
        super().__init__(run)
        # Each copy's weight, and the moment at which it was made
        self._copies: WeakKeyDictionary[Any, tuple[torch.Tensor, Any]] = WeakKeyDictionary()
        self._writes = 0

    def _moment(self, weight: torch.Tensor) -> Any:
        """Return a mark that stays the same for as long as the weight does."""
        return self.run.updates, self._writes, weight.data_ptr()

    @override
    def on_update(self, update: Update) -> Outcomes:
        if not count_open_autocast_blocks():  # Copies that are left are the program's own.
            self._copies.clear()
        return ()

    @override
    def on_operation(self, operation: Operation) -> Outcomes:
        self._writes += bool(operation.operator.writes)
        # Backwards, so that a layer's weight comes before its bias.
        for tensor in operation.reads()[::-1] if operation.site.phase == "forward" else ():
            if operation.name == "_to_copy" and tensor in self.run.stored.parameters:
                for copy in filter(is_narrow, operation.values()):
                    self._copies[copy.untyped_storage()] = tensor, self._moment(tensor)
            elif known := self._copies.get(tensor.untyped_storage()):
                yield from self._judge(operation, tensor, *known)

    def _judge(
        self, operation: Operation, view: torch.Tensor, weight: torch.Tensor, made_at: Any
    ) -> Outcomes:
        if made_at == self._moment(weight) or view.numel() != weight.numel():
            return
        copy = view.as_strided(weight.shape, weight.stride(), 0)
        if (changed := share(copy != weight.to(copy.dtype))).part:
            name = self.run.stored.name_of(weight)
            fact = Fact(
                "{op} at {line} reads a {dtype} copy of {name} that is out of date: {changed} "
                "values have changed since it was made. Autocast keeps its copies until its "
                "outermost block ends, and that was open while the weight changed.",
                op=operation.site.op,
                line=str(operation.site.line),
                dtype=copy.dtype,
                name=name,
                changed=changed,
            )
            site = operation.site._replace(module=name)
            if self.run.requests.autocast_line:  # That is the line to change.
                site = site._replace(op="autocast", line=self.run.requests.autocast_line)
            yield Harm(Evidence(Cause.STALE_CACHE, site, fact, remedy=_REMEDY), Severity.MISUSE)
