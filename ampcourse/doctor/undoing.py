"""Save whatever a step is about to change, so that `diagnose` can put it back."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from typing_extensions import override

from ampcourse._containers import tensors_in
from ampcourse.doctor.loop.listener import Listener
from ampcourse.tracing.operations import Operation
from ampcourse.tracing.saved_state import SavedState
from ampcourse.tracing.tensors import is_plain


class Undoing(Listener):
    """Saves what a step is about to change, even if the caller has not named it."""

    def __init__(self, *things: Any) -> None:
        self.saved = SavedState(*things)
        self._made: WeakSet[Any] = WeakSet()

    @override
    def on_first_use(self, thing: Any) -> None:
        self.saved.keep(thing)

    def perform(self, operation: Operation, run: Callable[[], Any]) -> Any:
        """Save what an operation writes, such as a moving average of the model, and run it."""
        for tensor in filter(is_plain, operation.written()):
            is_kept = tensor.is_inference() or operation.operator.is_between_ranks
            if not is_kept and tensor.untyped_storage() not in self._made:
                self.saved.keep_values(tensor)
        result = run()
        if not operation.operator.writes:
            self._made.update(t.untyped_storage() for t in filter(is_plain, tensors_in([result])))
        return result
