"""Guard the calls of a model from inside, where a framework owns the loop."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol, Self

import torch
from torch import nn

from ampcourse._patching import replaced
from ampcourse._torch_internals import (
    COPY_FOR_DATA_PARALLEL,
    compile_only_its_callees,
    is_checkpointing,
    is_in_backward_pass,
    uncompiled,
)
from ampcourse.guard.calls import SavedCall, tensors_in_objects
from ampcourse.precision.errors import NonFiniteError
from ampcourse.precision.model import MixedForward
from ampcourse.precision.naming import unwrap
from ampcourse.tracing.measures import total
from ampcourse.tracing.snapshot import Snapshot
from ampcourse.tracing.tensors import floats_in

_logger = logging.getLogger("ampcourse")
_NOT_IN_ONE_GRAPH = (
    "An attached ampcourse.Guard has to look at each result, so it cannot be a part of one graph. "
    "Compile the model itself and attach Guard(compiled_model), or leave out fullgraph=True."
)


class Healer(Protocol):
    """What an attachment needs of a Guard."""

    model: nn.Module

    def is_fine(self, result: Any, snapshot: Snapshot) -> bool: ...

    def heal(self, fn: Callable[[], Any], snapshot: Snapshot, inside: nn.Module | None) -> Any: ...


class _BadScores(Exception):
    """Ends `generate` before it samples from NaN, which on a GPU would end the process."""

    def __init__(self, peaks: list[torch.Tensor]) -> None:
        self.peaks = peaks


class Attachment:
    """What `Guard.attach` returns. It lasts until `remove()`, or the end of a `with` block."""

    def __init__(self, guard: Healer, entries: Sequence[nn.Module]) -> None:
        self.guard = guard
        self._entries = list(dict.fromkeys(entries))
        self._is_busy = False  # Calls within a guarded call are healed as a part of that one.
        self._has_masks = False
        self._reasons_told: set[str] = set()
        self._replaced: list[tuple[nn.Module, str, Any]] = []
        self.install()

    def install(self) -> Self:
        """Begin to guard, or begin again after `remove`.

        :meta private:
        """
        for entry in self._entries:
            if isinstance(earlier := getattr(MixedForward.of(entry), "guard", None), Attachment):
                earlier.remove()
        for entry in self._entries:
            MixedForward.install(entry).guard = self
            self._replace(entry, COPY_FOR_DATA_PARALLEL, _refuse_data_parallel)
            if hasattr(entry, "generate") and uncompiled(entry) is None:
                self._replace(entry, "generate", partial(self._generate, entry.generate))  # type: ignore[arg-type]
        return self

    def _replace(self, module: nn.Module, name: str, method: Callable[..., Any]) -> None:
        self._replaced.append((module, name, vars(module).get(name)))
        vars(module)[name] = method

    def remove(self) -> None:
        """Stop guarding. The layers that were promoted stay so."""
        for entry in self._entries:
            if (forward := MixedForward.of(entry)) and forward.guard is self:
                forward.guard = None
                forward.remove_if_idle()
        while self._replaced:
            module, name, own = self._replaced.pop()
            del vars(module)[name]
            if own:
                vars(module)[name] = own

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __call__(
        self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Run `forward` once, and heal it if it fails. Only `forward` is ever compiled."""
        if self._is_busy or torch.compiler.is_exporting():
            return forward(*args, **kwargs)
        call = self._begin(module, forward, args, kwargs)
        try:
            output = [forward(*args, **kwargs)]  # In a list, so that healing can let go of it
            return output[0] if call is None else self._healed(call, output)
        finally:
            self._is_busy = False

    @torch.compiler.disable(reason=_NOT_IN_ONE_GRAPH)
    def _begin(
        self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> SavedCall | None:
        """Returns None if the result is not to be checked."""
        if is_in_backward_pass():  # Checkpointing repeats a call that has been guarded.
            return None
        call = SavedCall(self.guard.model, unwrap(module), forward, args, kwargs)
        if torch.is_grad_enabled() and is_checkpointing():
            # A checkpoint around the call would record each trial, so make them beforehand.
            with torch.no_grad(), self._busy():
                self._healed(call, [forward(*args, **kwargs)])
            call.restore()
            self._is_busy = True
            return None
        self._is_busy = True
        return call

    @torch.compiler.disable
    def _healed(self, call: SavedCall, output: list[Any]) -> Any:
        if self.guard.is_fine(self._judged(output), call.snapshot):
            return output[0]

        def attempt() -> Any:
            output.clear()  # Let go of the last trial's graph.
            output.append(call.repeat())
            return self._judged(output)

        error = self._try_to_heal(attempt, call)
        if error and error.reason == "fp32" and not self._has_masks:
            self._has_masks = True  # Perhaps all that fails in fp32 is -inf, put there on purpose.
            if self.guard.is_fine(attempt(), call.snapshot) or not self._try_to_heal(attempt, call):
                return output[0]
            self._has_masks = False
        if error:
            attempt()
            call.snapshot.restore()  # A scaler will skip this batch, but not mend the buffers.
            if error.reason not in self._reasons_told:
                self._reasons_told.add(error.reason)
                _logger.warning("Guard passes on a result that it cannot heal. %s", error)
        return output[0]

    def _busy(self) -> Any:
        return replaced(self, "_is_busy", True)

    def _judged(self, output: Any) -> Any:
        """Return the values that have to be finite.

        Once fp32 has given -inf too, that counts as a mask.
        """
        return _peaks(output) if self._has_masks else [0.0, *floats_in(tensors_in_objects(output))]

    def _generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run `generate` under the guard.

        After a failure all of it is repeated, since it runs an encoder apart and fills a cache.
        """
        if self._is_busy:
            return generate(*args, **kwargs)
        call, tokens = SavedCall(self.guard.model, None, generate, args, kwargs), None

        def attempt(make: Callable[[], Any] = call.repeat) -> Any:
            nonlocal tokens
            try:
                with self._busy(), self._checking_scores():
                    tokens = make()
            except _BadScores as stop:
                return stop.peaks
            return 0.0

        is_fine = self.guard.is_fine(attempt(call.make), call.snapshot)
        if not is_fine and (error := self._try_to_heal(attempt, call)):
            raise error  # Tokens that were chosen from NaN would look like an answer.
        return tokens

    def _checking_scores(self) -> ExitStack:
        hooks = ExitStack()
        for module in self.guard.model.modules():
            if hasattr(module, "generate"):  # A wrapper, such as peft's, leaves it to an inner one.
                hooks.enter_context(module.register_forward_hook(_stop_at_bad_scores))
        return hooks

    def _try_to_heal(self, attempt: Callable[[], Any], call: SavedCall) -> NonFiniteError | None:
        """Returns an error that is of this batch alone, and raises one that would come again."""
        call.require_repeatable()
        try:
            self.guard.heal(attempt, call.snapshot, call.module)
        except NonFiniteError as error:
            if error.reason == "state":
                raise
            return error
        return None


compile_only_its_callees(MixedForward.__call__)
compile_only_its_callees(Attachment.__call__)


def _refuse_data_parallel() -> None:
    raise TypeError("Guard cannot heal the copies that nn.DataParallel makes. Use torchrun.")


def _peaks(output: Any) -> list[Any]:
    """Return the maximum of each output. It is finite unless there is NaN, +inf, or only -inf."""
    return [0.0, *(tensor.detach().amax() for tensor in floats_in(tensors_in_objects(output)))]


def _stop_at_bad_scores(module: nn.Module, _: Any, output: Any) -> None:
    peaks = _peaks(output)
    if not total(peaks[1:]).isfinite():
        raise _BadScores(peaks)
