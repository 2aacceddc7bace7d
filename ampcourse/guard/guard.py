"""Heal an overflow in the forward pass while training goes on."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ampcourse._containers import tensors_in
from ampcourse._torch_internals import uncompiled
from ampcourse.guard.attachment import Attachment
from ampcourse.guard.search import PromotionSearch
from ampcourse.numerics.formats import SIXTEEN_BITS
from ampcourse.precision.errors import NonFiniteError
from ampcourse.precision.naming import unwrap
from ampcourse.precision.plan_files import plan_as_text, plan_from_text
from ampcourse.precision.plans import apply_plan, keep_for_earlier_passes, precision_plan
from ampcourse.precision.renaming import in_the_names_of
from ampcourse.tracing.origins import Origin, OriginTracer
from ampcourse.tracing.snapshot import Snapshot
from ampcourse.tracing.tracer import untraced

T = TypeVar("T")

_logger = logging.getLogger("ampcourse")


class Guard:
    """Runs a forward pass, and promotes layers to fp32 if its result or a buffer is not finite.

    Where torch.distributed is initialised, all ranks have to call it together, unless
    `distributed=False`. `events` has one line for each time that it changed the plan.

    Call the guard with a function that runs the forward pass, or use `attach` to guard every call.

    Args:
        model: The whole model. It may be wrapped, compiled or in DDP.
        distributed: Whether the ranks decide together.

    Example:
        >>> guard = ampcourse.Guard(model)
        >>> with torch.autocast("cpu", torch.float16):
        ...     logits = guard(lambda: model(images))
    """

    def __init__(self, model: nn.Module, *, distributed: bool = True) -> None:
        self.model = unwrap(model)
        self.events: list[str] = []
        self._distributed, self._where = distributed, ""
        # Until a sum raises a false alarm, as it does for a buffer that holds -inf on purpose.
        self._sums_suffice = True
        parallel = (m for m in model.modules() if isinstance(m, DistributedDataParallel))
        self._compiled = [
            m for m in model.modules() if uncompiled(m) is not None and unwrap(m) is self.model
        ]
        self._group = next((module.process_group for module in parallel), None)

    def __call__(self, fn: Callable[[], T]) -> T:
        """Return `fn()`, or raise NonFiniteError and leave the model and its plan as they were.

        `fn` must be repeatable: it is called several times after a failure, and must compute the
        same batch each time. So draw the batch before, and call backward after.
        """
        snapshot = Snapshot(self.model)
        result = fn()
        if self.is_fine(result, snapshot):
            return result
        del result  # Its graph would take memory during all the trials.
        return self.heal(fn, snapshot)

    def attach(self, *parts: nn.Module) -> Attachment:
        """Guard each call of the model and of its `generate`, from now on.

        Use the result in a `with` block, or call its `remove()`, to end that.

        Args:
            parts: Modules of the model that the loop calls directly, to guard their calls too.
        """
        return Attachment(self, [*self._compiled, self.model, *parts])

    def state_dict(self) -> dict[str, str]:
        """The model's plan, for a framework's checkpoint."""
        return plan_as_text(precision_plan(self.model))

    def load_state_dict(self, state: Mapping[str, str]) -> None:
        """Add a saved plan to the one that the model has."""
        apply_plan(
            self.model,
            precision_plan(self.model) | in_the_names_of(self.model, plan_from_text(state)),
        )

    def is_fine(self, result: Any, snapshot: Snapshot) -> bool:
        """Whether the result, and the buffers that were finite in the snapshot, are finite.

        :meta private:
        """
        if self._sums_suffice and self._sum_is_finite(result, snapshot):
            return True
        is_fine = self._is_fine_everywhere(result, snapshot)
        self._sums_suffice &= not is_fine
        return is_fine

    def heal(self, fn: Callable[[], T], snapshot: Snapshot, inside: nn.Module | None = None) -> T:
        """Promote layers until `fn` is finite, and return its result.

        `fn` has failed once, and `snapshot` was taken just before.

        `inside` is the module whose `forward` it is, if it is no call of a module.

        :meta private:
        """
        plan, remember = precision_plan(self.model), keep_for_earlier_passes(self.model)
        try:
            result = self._heal(fn, snapshot, inside)
        except BaseException:
            apply_plan(self.model, plan)
            snapshot.restore()
            raise
        remember()
        return result

    def _heal(self, fn: Callable[[], T], snapshot: Snapshot, inside: nn.Module | None) -> T:
        def is_cured() -> bool:
            snapshot.restore()
            return self._is_fine_everywhere(fn(), snapshot)

        def trace() -> tuple[bool, Origin | None]:
            snapshot.restore()
            with OriginTracer(self.model) as tracer:
                if inside is not None:
                    tracer.begin_inside(inside)
                result = fn()
            failed = bool(self._failure_flag(result, snapshot))
            outcomes = self._gathered((failed, tracer.blame(result) if failed else None))
            failures = [(rank, origin) for rank, (bad, origin) in enumerate(outcomes) if bad]
            if failures and len(outcomes) > 1:
                self._where = f" on rank {failures[0][0]}"
            return not failures, failures[0][1] if failures else None

        def find_module() -> tuple[bool, str | None]:
            is_fine, origin = trace()
            return is_fine, origin.module if origin else None

        self._where = ""
        search = PromotionSearch(self.model, is_cured, find_module)
        # A compiled model would be compiled anew for each trial.
        with torch.compiler.set_stance("force_eager"):
            was_fine, origin = trace()
            why = f"{origin.describe() if origin else 'the result was not finite'}{self._where}"
            if was_fine:
                raise _not_repeatable()
            search.apply([""])
            fine_in_fp32, fp32_origin = trace()
            if not fine_in_fp32:
                raise _incurable(fp32_origin, self._where)
            promoted = search.find(origin.module if origin else None)

        search.apply(promoted)
        snapshot.restore()
        result = fn()
        if not self._is_fine_everywhere(result, snapshot):
            raise _not_repeatable()
        names = ", ".join(name or "the whole model" for name in promoted)
        self.events.append(f"Guard promoted {names} to float32, because {why}.")
        if not self._has_peers() or dist.get_rank(self._group) == 0:
            _logger.warning("%s", self.events[-1])
        return result

    def _sum_is_finite(self, result: Any, snapshot: Snapshot) -> bool:
        """The cheapest test there is: a sum is finite only if all its terms are."""
        tensors = [t for t in tensors_in(result) if t.is_floating_point() or t.is_complex()]
        if not tensors or any(t.is_complex() for t in tensors):
            return self._is_fine_everywhere(result, snapshot)
        with untraced():  # Or the doctor would take this test for a decision of the program's.
            total = tensors[0].sum(dtype=torch.float32)
            for values in (*tensors[1:], *snapshot.present_floats()):
                total = total + values.sum(dtype=torch.float32).to(total.device)
            if not all(map(math.isfinite, _numbers_in(result))):
                total = total + math.nan
        return math.isfinite(self._total_over_ranks(total))

    def _is_fine_everywhere(self, result: Any, snapshot: Snapshot) -> bool:
        return not self._total_over_ranks(self._failure_flag(result, snapshot).float())

    def _total_over_ranks(self, value: torch.Tensor) -> float:
        """Sum a value over the ranks, with one small collective and one wait for the device."""
        if self._has_peers():
            value = value.to(next(self.model.parameters(), value).device)
            dist.all_reduce(value, group=self._group)
        return value.item()

    def _failure_flag(self, result: Any, snapshot: Snapshot) -> torch.Tensor:
        floats = [t.detach() for t in tensors_in(result) if t.is_floating_point() or t.is_complex()]
        numbers = _numbers_in(result)
        if not floats and not numbers and not tensors_in(result):
            raise TypeError(f"The guarded function must return its loss or output, not {result!r}.")
        with untraced():
            flags = [(t - t != 0).any() for t in floats] + snapshot.spoiled_flags()
            failed = flags[0] if flags else torch.tensor(False)
            for flag in flags[1:]:
                failed = failed | flag.to(failed.device, non_blocking=failed.is_cuda)
            return failed if all(map(math.isfinite, numbers)) else torch.ones_like(failed)

    def _has_peers(self) -> bool:
        return self._distributed and dist.is_available() and dist.is_initialized()

    def _gathered(self, value: T) -> list[T]:
        if not self._has_peers():
            return [value]
        values = [value] * dist.get_world_size(self._group)
        dist.all_gather_object(values, value, self._group)
        return values


def _numbers_in(value: Any) -> list[float]:
    if isinstance(value, float):
        return [value]
    parts = (
        value.values()
        if isinstance(value, Mapping)
        else value
        if isinstance(value, list | tuple)
        else ()
    )
    return [number for part in parts for number in _numbers_in(part)]


def _not_repeatable() -> NonFiniteError:
    return NonFiniteError(
        "The guarded function is not repeatable: with the same buffers and random state it was "
        "finite one time and not another. Draw the batch outside it. If the model is compiled, "
        "only its compiled form may fail.",
        "not_repeatable",
    )


def _incurable(origin: Origin | None, where: str) -> NonFiniteError:
    """Make the error for a failure that stays with the whole model in fp32, from its origin."""
    if origin is None:
        return NonFiniteError(f"The result is not finite in fp32 either{where}.", "fp32")
    detail = f"{origin.describe()}{where}"
    if origin.kind == "input":
        return NonFiniteError(f"The input is not finite: {detail}. Skip this batch.", "input")
    if origin.kind == "state":
        return NonFiniteError(
            f"The model is broken already: {detail}. Go back to a checkpoint.", "state"
        )
    if origin.dtype not in SIXTEEN_BITS:
        return NonFiniteError(
            f"It fails in fp32 too, so precision is not the cause: {detail}.", "fp32"
        )
    if origin.module is None:
        return NonFiniteError(
            f"No promotion cures it: {detail}. Compute that in float32.", "outside"
        )
    return NonFiniteError(
        f"No promotion cures it: {detail}. The module casts to 16 bits itself, or stores a buffer "
        "in them. Keep that tensor in float32.",
        "fixed_type",
    )
