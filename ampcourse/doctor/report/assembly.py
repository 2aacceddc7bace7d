"""Put together the report from what an examination has seen so far."""

from collections.abc import Sequence

import torch.distributed as dist

from ampcourse.doctor.checks.pictures import spans_of
from ampcourse.doctor.evidence import Evidence, Remedy
from ampcourse.doctor.examination import Examination
from ampcourse.doctor.findings import Fault
from ampcourse.doctor.report.advice import Cure
from ampcourse.doctor.report.coverage import Coverage
from ampcourse.doctor.report.report import Ranges, Report
from ampcourse.doctor.report.sentences import sentence, spoken
from ampcourse.doctor.report.set_up import setup_of
from ampcourse.doctor.report.writing import finding_for, note_for
from ampcourse.numerics.formats import SIXTEEN_BITS
from ampcourse.tracing.sites import frames_of, users_line


def present_rank() -> int | None:
    """Returns None where this process is the only one."""
    has_group = dist.is_available() and dist.is_initialized()
    return dist.get_rank() if has_group and dist.get_world_size() > 1 else None


def write_report(
    examination: Examination, cures: Sequence[Cure] = (), rank: int | None = None
) -> Report:
    """Make the report of an examination.

    `rank` is for a program that has closed its process group by now.
    """
    rank = present_rank() if rank is None else rank
    run, findings = examination.run, examination.conclusions()
    faults, notes = findings.ranked(), list(map(sentence, findings.notes.values()))
    notes += map(note_for, findings.stopped())
    error, crashed_at = "", None
    if (crash := examination.crash) is not None:
        error = ": ".join(filter(None, (type(crash).__name__, str(crash).strip())))
        crashed_at = users_line(frames_of(crash))
        notes.append(f"Step {max(run.step, 1)} ended with {error}")
    if examination.steps_skipped and not faults:
        notes.append(
            f"Gradients overflowed in {examination.steps_skipped} of the steps, and the weights "
            "were left alone. That is how a loss scale is found. "
            f"The latest step ran at {run.loss_scale.value:g}."
        )
    if examination.is_ruined and run.step > findings.last_step:
        last = findings.last_step
        notes.append(f"The weights are ruined after step {last}, so later steps were not examined.")
    if not examination.has_seen_the_model:
        notes.append("The model was never called, so no operation could be put down to a module.")
    setup = setup_of(run)
    return Report(
        [
            finding_for(fault, setup, _cure_of(fault.evidence, cures), rank, findings.close_looks)
            for fault in faults
        ],
        notes,
        examination.steps_looked_at,
        _ranges(examination, faults),
        coverage=_coverage(examination),
        error=error,
        error_location=str(crashed_at or ""),
        rank=rank,
        _losses=dict(examination.curve.losses),
    )


def _cure_of(evidence: Evidence, cures: Sequence[Cure]) -> Cure | None:
    module, remedies = evidence.site.module, (Remedy.MORE_PRECISION, Remedy.MORE_PRECISION_OR_EPS)
    if module is None or evidence.site.phase != "forward" or evidence.remedy not in remedies:
        return None
    fitting = [c for c in cures if not c.prefix or f"{module}.".startswith(f"{c.prefix}.")]
    return max(fitting, key=lambda cure: len(cure.prefix), default=None)


def _coverage(examination: Examination) -> Coverage:
    run, requests, looked_at = (
        examination.run,
        examination.run.requests,
        examination.steps_looked_at,
    )
    replaced = requests.replaced(run.tally.types, sorted(run.tally.devices))
    unseen = [*run.tally.unseen(), *([] if replaced else requests.unseen())]
    if not examination.has_seen_the_model:
        unseen.append("The model, which was never called.")
    has_tried = run.updates or examination.steps_skipped or examination.crash
    if 0 < looked_at <= examination.steps_skipped:
        unseen.append("An update of the weights, since the gradients overflowed in every step.")
    elif examination.loop.has_optimizer and not has_tried:
        unseen.append("An update of the weights, since the optimizer never took a step.")
    if not examination.is_ruined and (passed_over := run.step - looked_at):
        unseen.append(f"{passed_over:,} of the {run.step:,} steps, which were passed over.")
    scale = run.loss_scale.value
    return Coverage(
        run.tally.operations(),
        run.loss_scale.scaler is not None,
        scale if scale != 1 else None,
        tuple(unseen),
        tuple(replaced),
        run.tally.has_computed_in_16_bits,
        tf32={switch.value: count for switch, count in run.tally.tf32.items()},
    )


def _ranges(examination: Examination, faults: list[Fault]) -> Ranges | None:
    root, ranges = faults[0].evidence if faults else None, examination.ranges
    dtype = root.dtype if root and root.dtype and root.dtype.itemsize == 2 else ranges.dtype
    outputs, gradients = (
        spans_of(ranges.outputs),
        dict(reversed(spans_of(ranges.gradients).items())),
    )
    if dtype not in SIXTEEN_BITS or not outputs:
        return None
    if root and root.values:  # What went out of range may never have left its module.
        rows = gradients if root.site.phase == "backward" else outputs
        place = "outside the model" if root.site.module is None else root.site.module or "(model)"
        rows[f"{place}: {spoken(root.site.op)}"] = root.values
    return Ranges(dtype, outputs, gradients, ranges.loss_scale)
