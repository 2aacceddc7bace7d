"""Turn what was measured at one operation into a suspect, with the numbers that prove it."""

import math
from typing import Protocol

import torch
import torch.distributed as dist

from ampcourse.doctor.evidence import Cause, Evidence, Fact, Remedy
from ampcourse.doctor.loop.stored import Slot, StoredTensors
from ampcourse.doctor.loop.variables import variable_sharing
from ampcourse.doctor.shadows.casts import Casts
from ampcourse.doctor.shadows.ledger import Flush, Rounding
from ampcourse.tracing.measures import (
    Share,
    count_nonzero,
    gap,
    has_only_minus_inf,
    is_finite,
    largest,
    nonfinite_share,
    rms,
    share,
    smallest,
    span,
)
from ampcourse.tracing.operations import Operation
from ampcourse.tracing.operators import CLAMPS, DIVISIONS, REDUCTIONS_OVER_RANKS, SUMS_OF_TWO
from ampcourse.tracing.sites import Site, running_frames
from ampcourse.tracing.tensors import widened

TURN_OFF_TF32 = (
    "Turn TF32 off, at least for this product. Put this after any line that allows it:\n    {line}"
)


def _what(operation: Operation) -> str:
    return "gradients" if operation.site.phase == "backward" else "values"


def overflow(operation: Operation, real: torch.Tensor, right: torch.Tensor | None) -> Evidence:
    limit, peak = torch.finfo(real.dtype).max, math.inf if right is None else largest(right)
    wording = (
        "{op:spoken} gives {what} up to {peak:.3g}, and {dtype} ends at {limit:.6g}, so {bad} "
    )
    wording += "overflow."
    if right is None:
        wording = (
            "{op} gives {bad} inf or NaN in {dtype} from finite inputs. It could not be run again "
            "in float32, so the overflow is inferred."
        )
    elif 2 * share(right.abs() >= limit).part < nonfinite_share(real).part:
        wording = (
            "{op} overflows inside its {dtype} kernel: {bad} {what} are inf or NaN, where float32 "
            "gives at most {peak:.3g}."
        )
    site, what, bad = operation.site, _what(operation), nonfinite_share(real)
    fact = Fact(wording, op=site.op, what=what, peak=peak, dtype=real.dtype, limit=limit, bad=bad)
    return Evidence(Cause.OVERFLOW, site, fact, real.dtype, None if right is None else span(right))


def underflow(
    operation: Operation, real: torch.Tensor, right: torch.Tensor, error: float
) -> Evidence:
    fact = Fact(
        "{op:spoken} gives {what} of about {size:.2g}, and {dtype} has nothing between 0 and "
        "{least:.1g}. {lost} become zero, an error of {error:.0%}.",
        op=operation.site.op,
        what=_what(operation),
        size=rms(right),
        dtype=real.dtype,
        least=smallest(real.dtype),
        lost=share((widened(real) == 0) & (right != 0)),
        error=error,
    )
    return Evidence(Cause.UNDERFLOW, operation.site, fact, real.dtype, span(right))


def flushes_in(
    operation: Operation, real: torch.Tensor, right: torch.Tensor, due: int
) -> tuple[Flush, ...]:
    """What this operation itself rounded to zero, of the `due` values that should not be."""
    site, vanishes = operation.site, smallest(real.dtype) / 2
    for constant in operation.constants() if operation.name in SUMS_OF_TWO | CLAMPS else ():
        if 0 < abs(constant) <= vanishes:
            name = "eps" if site.optimizer else "the constant"
            what = Fact("{name} ({constant:.3g})", name=name, constant=constant)
            return (Flush(site, real.dtype, what, True),)
    lost = Share(due - count_nonzero(right.to(real.dtype)), right.numel())
    if not lost.part:
        return ()
    is_a_square = site.optimizer and operation.name == "addcmul"
    name = "the second moment" if is_a_square else "the result of {op:spoken}"
    what = Fact(name + " ({lost} values)", op=site.op, lost=lost)
    return (Flush(site, real.dtype, what, False),)


def flushed_to_zero(operation: Operation, flushes: tuple[Flush, ...], outcome: Fact) -> Evidence:
    first, site, subject = flushes[0], operation.site, "the input of {op}"
    if operation.name in DIVISIONS:
        subject = (
            "{optimizer}'s denominator for this weight" if site.optimizer else "the denominator"
        )
    fact = Fact(
        subject
        + " is zero in {dtype}, because {causes:and} {verb}: up to {vanishes:.1g} rounds to "
        "zero. {outcome}",
        op=site.op,
        optimizer=site.optimizer,
        dtype=first.dtype,
        causes=[flush.what for flush in flushes],
        verb=("underflows", "both underflow", "all underflow")[min(len(flushes), 3) - 1],
        vanishes=smallest(first.dtype) / 2,
        outcome=outcome,
    )
    has_lost_eps = any(flush.is_constant for flush in flushes)
    remedy = Remedy.MORE_PRECISION_OR_EPS if has_lost_eps else Remedy.MORE_PRECISION
    return Evidence(Cause.UNDERFLOW, first.site, fact, first.dtype, remedy=remedy)


def vanished(flush: Flush, outcome: Fact) -> Evidence:
    wording = "{what} underflows in {dtype}: up to {limit:.1g} rounds to zero. {outcome}"
    limit = smallest(flush.dtype) / 2
    fact = Fact(wording, what=flush.what, dtype=flush.dtype, limit=limit, outcome=outcome)
    return Evidence(Cause.UNDERFLOW, flush.site._replace(phase="forward"), fact, flush.dtype)


def lost_resolution(rounding: Rounding, outcome: Fact) -> Evidence:
    site, dtype, size, switch = rounding
    fact = Fact(
        "{op:spoken} rounds values of about {size:.4g} to {dtype}, whose numbers are {gap:.3g} "
        "apart there, so values that must differ become equal. {outcome}",
        op=site.op,
        size=size,
        dtype=rounding.type_name,
        gap=rounding.gap_at(size),
        outcome=outcome,
    )
    if site.phase == "optimizer" and not site.optimizer:  # In a loop, it makes the next batch.
        site = site._replace(phase="forward")
    remedy = Fact(TURN_OFF_TF32, line=switch.value) if switch else Remedy.MORE_PRECISION
    return Evidence(Cause.LOST_RESOLUTION, site, fact, dtype, remedy=remedy)


def lost_additions(operation: Operation, real: torch.Tensor, right: torch.Tensor) -> Evidence:
    fact = Fact(
        "{op:spoken} keeps a sum in {dtype}. It reaches {reached:.4g}, where float32 gives "
        "{right:.4g}: numbers are {gap:.3g} apart there, and smaller additions are rounded away.",
        op=operation.site.op,
        dtype=real.dtype,
        reached=largest(real),
        right=largest(right),
        gap=gap(largest(real), real.dtype),
    )
    return Evidence(Cause.LOST_UPDATE, operation.site, fact, real.dtype)


def outcome_nonfinite(operation: Operation, real: torch.Tensor) -> Fact:
    return Fact(
        "Then {op}{where} gives {bad} inf or NaN, and in float32 it does not.",
        op=operation.site.op,
        where=" in the backward pass" if operation.site.phase == "backward" else "",
        bad=nonfinite_share(real),
    )


def fails_in_fp32(operation: Operation, real: torch.Tensor) -> Evidence:
    inputs = [_range_of(operation.earlier(tensor)) for tensor in operation.reads()[:3]]
    wording = "{op} gives {bad} inf or NaN, and does so in float32 too."
    wording += " Its inputs: {inputs:semicolons}." if inputs else ""
    fact = Fact(wording, op=operation.site.op, bad=nonfinite_share(real), inputs=inputs)
    return Evidence(
        Cause.NOT_PRECISION, operation.site, fact, real.dtype, None, Remedy.GUARD_THE_DOMAIN
    )


def _range_of(tensor: torch.Tensor) -> Fact:
    values = widened(tensor)
    low, high = (end.item() for end in torch.aminmax(values))
    if low == high or math.isnan(low):
        return Fact("{low:.3g}", low=low)
    zeros = int((values == 0).sum())
    wording = "{low:.3g} to {high:.3g}" + (" ({zeros:,} of them zero)" if zeros else "")
    return Fact(wording, low=low, high=high, zeros=zeros)


def infinite_constant(operation: Operation) -> Evidence:
    site = operation.site
    fact = Fact("{op} writes an infinite constant, which is not masked out later.", op=site.op)
    return Evidence(
        Cause.NOT_PRECISION, site, fact, remedy=Remedy.GUARD_THE_DOMAIN, is_intended=True
    )


def between_ranks(operation: Operation, result: torch.Tensor) -> Evidence:
    """Explain a collective's result that is not finite, although all that this rank sent was."""
    ranks, limit = dist.get_world_size(), torch.finfo(result.dtype).max
    own = max((largest(operation.earlier(tensor)) for tensor in operation.reads()), default=0.0)
    # The ranks' values are of one size, give or take a little.
    if operation.name not in REDUCTIONS_OVER_RANKS or 2 * ranks * own < limit:
        return _from_another_rank(operation.site)
    fact = Fact(
        "this rank's values reach {own:.3g}, and {dtype} ends at {limit:.6g}. In their sum over "
        "{ranks} ranks, {bad} overflow.",
        own=own,
        dtype=result.dtype,
        limit=limit,
        ranks=ranks,
        bad=nonfinite_share(result),
    )
    site = operation.site._replace(module="")
    return Evidence(Cause.OVERFLOW, site, fact, result.dtype, None, Remedy.DIVIDE_BEFORE_THE_SUM)


def _from_another_rank(site: Site) -> Evidence:
    fact = Fact("inf or NaN came with the values of another rank. See that rank's report.")
    site, remedy = site._replace(module=""), Remedy.SEE_ANOTHER_RANK
    return Evidence(Cause.POISONED_STATE, site, fact, remedy=remedy, is_unsure=True)


class _Run(Protocol):
    @property
    def stored(self) -> StoredTensors: ...
    @property
    def casts(self) -> Casts: ...
    @property
    def has_communicated(self) -> bool: ...


def nonfinite_from_outside(
    run: _Run, site: Site, tensor: torch.Tensor, values: torch.Tensor
) -> Evidence:
    """Explain an inf or a NaN that no operation of this step made."""
    slot = run.stored.slot_of(tensor)
    if slot and not is_finite(slot.tensor):
        return broken_already(site, slot, run.casts.site_of(slot.tensor))
    if run.has_communicated and site.phase != "forward":
        return _from_another_rank(site)
    index = tuple((~widened(values).isfinite()).nonzero()[0].tolist())
    # A healthy run's masks come here too, and reading a frame's variables keeps them alive.
    variable = "" if has_only_minus_inf(values) else variable_sharing(tensor, running_frames())
    wording = "a {dtype} tensor of shape {shape}" + (" from `{variable}`" if variable else "")
    wording += " comes into the step with {bad} values not finite, first {first} at {index}."
    fact = Fact(
        wording,
        variable=variable,
        dtype=values.dtype,
        shape=tuple(values.shape),
        bad=nonfinite_share(values),
        first=values[index].item(),
        index=list(index),
    )
    may_be_cast = values.dtype == torch.float16 and not values.isnan().any()
    remedy = _WIDEN_OR_MEND if may_be_cast else MEND_THE_SAMPLE
    outside = site._replace(phase="forward", module="")
    return Evidence(Cause.BAD_INPUT, outside, fact, values.dtype, remedy=remedy, reader=None)


MEND_THE_SAMPLE = Fact("Find that sample, and drop it or fill it in. Float32 would fail on it too.")
_WIDEN_OR_MEND = Fact(
    "Float16 stores any number beyond 65504 as inf. If that happened here, use a smaller one or "
    "float32. If it was inf before, find that sample, and drop it or fill it in."
)


def broken_already(site: Site, slot: Slot, cast: Site | None) -> Evidence:
    site, tensor, name = site._replace(module=slot.owner), slot.tensor, str(slot)
    wording, bad = "{name} holds {bad} inf or NaN when the step begins.", nonfinite_share(tensor)
    is_fresh_cast = cast is not None and cast.step >= site.step - 1
    is_rewritten = slot.kind == "state" or (slot.is_a_running_statistic and not is_fresh_cast)
    if tensor.dtype != torch.float16 or is_rewritten or tensor.isnan().any():
        remedy = Fact("Go back to a checkpoint, and watch the steps that follow it.")
        return Evidence(
            Cause.POISONED_STATE, site, Fact(wording, name=name, bad=bad), remedy=remedy
        )
    wording += " Its largest finite value is {peak:.3g}."
    fact = Fact(wording, name=name, bad=bad, peak=largest(tensor))
    remedy = Fact(
        "If a cast to float16 did this, keep {name} in float32 or use bfloat16.", name=name
    )
    if cast:
        site = site._replace(op=cast.op, line=cast.line)
    return Evidence(Cause.OVERFLOW, site, fact, torch.float16, remedy=remedy)
