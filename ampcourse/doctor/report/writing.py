"""Write a fault down as a finding."""

from ampcourse.doctor.evidence import Cause
from ampcourse.doctor.findings import Fault
from ampcourse.doctor.report.advice import Cure, Setup, fix_for
from ampcourse.doctor.report.finding import Finding
from ampcourse.doctor.report.sentences import phrase, sentence, some
from ampcourse.doctor.thresholds import LIMITS


def note_for(stopped: Fault) -> str:
    evidence = stopped.evidence
    return (
        f"A harm has stopped: {evidence.cause}{_in(evidence.site.module)} was last seen in step "
        f"{stopped.last_step}. In step {stopped.first_step}, {phrase(evidence.fact)}"
    )


def finding_for(
    fault: Fault, setup: Setup, cure: Cure | None, rank: int | None, close_looks: int
) -> Finding:
    """Word a fault as a finding. `close_looks` is the number of those in the whole run."""
    evidence, site, line = fault.evidence, fault.evidence.site, fault.evidence.site.line
    why = sentence(evidence.fact)
    if evidence.reader:
        why += f" It is first used in {evidence.reader}."
    if fault.origin:
        why += f" It began{_in(fault.origin.site.module)}: {phrase(fault.origin.fact)}"
    if fault.is_unsure and evidence.cause == Cause.NOT_PRECISION:
        why += " Not all that led to it was recomputed: use deep=True to be sure of the cause."
    consequences = [*map(sentence, fault.consequences.values()), *map(_follower, fault.followers)]
    if others := [name for name in fault.modules if name != site.module]:
        consequences.append(f"The same happens in {some(others)}.")
    if (later := close_looks - fault.close_looks) >= LIMITS.looks_to_recover:
        last = fault.last_step
        consequences.append(f"It was last seen in step {last}, and not in {later} later looks.")
    return Finding(
        evidence.cause.value,
        site.phase,
        site.module or "",
        site.op,
        fault.first_step,
        str(line or ""),
        why,
        fix_for(evidence, setup, cure).strip(),
        tuple(consequences),
        line.code() if line else "",
        rank,
        fault.steps,
        plan=dict(cure.plan) if cure else {},
        library_location=str(line.inner) if line and line.inner else "",
        library_code=line.inner.code() if line and line.inner else "",
    )


def _follower(fault: Fault) -> str:
    evidence = fault.evidence
    what = f"{evidence.cause.replace('_', ' ')}{_in(evidence.site.module)}"
    return f"Step {fault.first_step}, {what}: {phrase(evidence.fact)}"


def _in(module: str | None) -> str:
    return f" in {module}" if module else ""
