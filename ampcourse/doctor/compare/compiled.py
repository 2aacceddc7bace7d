"""Run a script really compiled, and say where it parts from eager and which setting cures that."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from ampcourse._torch_internals import COMPILED_BACKWARD_AS_EAGER, COMPILED_ROUNDING_AS_EAGER
from ampcourse.doctor.compare.distances import relative_error
from ampcourse.doctor.compare.jobs import CompilerTrial, Job, Setting
from ampcourse.doctor.compare.recording import Pass, Recording, Runs
from ampcourse.doctor.compare.thresholds import LIMITS
from ampcourse.doctor.evidence import Cause
from ampcourse.doctor.report import Finding
from ampcourse.doctor.report.comparison import CompiledComparison

_CURES: tuple[tuple[Setting, ...], ...] = (
    (COMPILED_BACKWARD_AS_EAGER,),
    (COMPILED_ROUNDING_AS_EAGER,),
    (COMPILED_BACKWARD_AS_EAGER, COMPILED_ROUNDING_AS_EAGER),
)
_REASONS = {
    COMPILED_BACKWARD_AS_EAGER: "The compiler traces the backward pass under the autocast that is "
    "around the call, also where the model switches autocast off.",
    COMPILED_ROUNDING_AS_EAGER: "Fused kernels leave out roundings that eager code makes.",
}
_ONLY_TRACED = (
    "The kernels that torch.compile generates for a GPU, which leave out some roundings. The "
    "stand-in can only trace the code as the compiler does."
)


class _Parting(NamedTuple):
    what: Literal["loss", "gradient", "overflow", "missing overflow"]
    number: int  # Of the backward pass, counted from 0
    name: str = ""
    error: float = math.inf


def compare_compiled(
    job: Job, run: Callable[[Job], Recording], runs: Runs, steps: int
) -> CompiledComparison:
    """Run the job compiled, and compare it with its eager run.

    `steps` is for how many the runs in `runs` were alike.
    """
    count = min(len(each.passes) for each in runs)
    count = sum(each.step <= steps for each in runs.written.passes[:count])
    if not count:
        return CompiledComparison(obstacle="It takes a run that can be compared with float32.")

    def trial(**options: object) -> Recording:
        return run(replace(job, trial=CompilerTrial(count, True)._replace(**options)))  # type: ignore[arg-type]

    eager, compiled = trial(is_compiled=False), trial()
    for name, recording in (("eager", eager), ("compiled", compiled)):
        if len(recording.passes) < count:
            return CompiledComparison(
                obstacle=f"The {name} run {recording.failure or 'ended early'}."
            )
    unseen = _ONLY_TRACED if job.gpu else ""
    parting, agreed = _first_parting(eager.passes, compiled.passes, runs)
    if not parting:
        return CompiledComparison(passes=agreed, unseen=unseen)

    def is_cured_by(settings: tuple[Setting, ...]) -> bool:
        passes = trial(settings=settings).passes
        return len(passes) == count and not _first_parting(eager.passes, passes, runs)[0]

    cure = next(filter(is_cured_by, _CURES[:1] if job.gpu else _CURES), ())
    probed = [
        trial(is_compiled=is_compiled, has_probes=True, passes=parting.number + 1).passes
        for is_compiled in (False, True)
    ]
    step = runs.written.passes[parting.number].step
    finding = _finding(parting, step, next(_parted_outputs(*probed), None), cure)
    return CompiledComparison(finding, passes=agreed, unseen=unseen)


def _first_parting(
    eager: list[Pass], compiled: list[Pass], runs: Runs
) -> tuple[_Parting | None, int]:
    """Return where the compiled run first parts from the eager one, and how many passes agreed."""
    for number, (ours, theirs) in enumerate(zip(eager, compiled, strict=True)):
        exact, rounded = runs.wide.passes[number], runs.control.passes[number]
        size = max(abs(ours.loss), abs(eager[0].loss), 1e-30)
        error, usual = abs(theirs.loss - ours.loss) / size, abs(rounded.loss - exact.loss) / size
        if math.isfinite(ours.loss) and not error <= max(
            LIMITS.output_error, LIMITS.output_margin * usual
        ):
            return _Parting("loss", number, error=error), number
        if ours.is_finite != theirs.is_finite:
            return _lasting_overflow(eager, compiled, number), number + 1
        # The backward pass begins at the last weight.
        for place in reversed(range(len(ours.gradients) if ours.is_finite else 0)):
            name, values = ours.gradients[place]
            error = relative_error(theirs.gradients[place][1], values)
            usual = relative_error(rounded.gradients[place][1], exact.gradients[place][1])
            if values.any() and error > max(LIMITS.compiled_gradient, LIMITS.output_margin * usual):
                return _Parting("gradient", number, name, error), number
    return None, len(eager)


def _lasting_overflow(eager: list[Pass], compiled: list[Pass], number: int) -> _Parting | None:
    """Return a parting if one run overflows in clearly more passes than the other.

    While a scaler looks for its scale, one run may find it a step before the other.
    """
    failing, other = (compiled, eager) if eager[number].is_finite else (eager, compiled)
    more = sum(each.is_finite for each in other) - sum(each.is_finite for each in failing)
    if more < LIMITS.persistence:
        return None
    names = [name for name, values in failing[number].gradients if not np.isfinite(values).all()]
    return _Parting(
        "overflow" if failing is compiled else "missing overflow", number, "".join(names[-1:])
    )


def _parted_outputs(eager: list[Pass], compiled: list[Pass]) -> Iterator[tuple[str, float]]:
    """Yields the modules whose outputs differ, in the order in which they return."""
    for ours, theirs in zip(eager, compiled, strict=False):
        for name, values in ours.outputs.items():
            error = relative_error(theirs.outputs.get(name, values), values)
            if error > LIMITS.compiled_output:
                yield name, error


def _finding(
    parting: _Parting, step: int, output: tuple[str, float] | None, cure: tuple[Setting, ...]
) -> Finding:
    gradient = f"the gradient of {parting.name}" if parting.name else "a gradient"
    evidence = {
        "loss": f"Compiled, the loss {_off_by(parting.error)}.",
        "gradient": f"Compiled, {gradient} {_off_by(parting.error)}.",
        "overflow": f"Compiled, {gradient} is inf or NaN. In the eager run it is finite.",
        "missing overflow": f"Eager, {gradient} is inf or NaN. Compiled, it is finite.",
    }[parting.what]
    module, phase = parting.name, "forward" if parting.what == "loss" else "backward"
    if output:
        module, phase = output[0], "forward"
        title = f"output of {module}" if module else "model's output"
        evidence = (
            f"The first values to part are the {title}, which {_off_by(output[1])}. {evidence}"
        )
    if cure:
        lines = [
            line for m, name, value in cure for line in (f"import {m}", f"{m}.{name} = {value!r}")
        ]
        fix = "Put this before the model is compiled. With it, the two runs were found to agree:"
        fix += "".join(f"\n    {line}" for line in lines)
    else:
        fix = (
            "None of the compiler's settings that were tried cures it. Compute that part in "
            "float32, or keep it out of the compiled code with @torch.compiler.disable."
        )
    cause = Cause.OVERFLOW if parting.what == "overflow" else Cause.COMPILED_DIFFERS
    evidence = " ".join([evidence, *(_REASONS[setting] for setting in cure)])
    return Finding(cause.value, phase, module, "torch.compile", step, "", evidence, fix)


def _off_by(error: float) -> str:
    return f"is {error:.0%} away from the eager one" if math.isfinite(error) else "is not finite"
