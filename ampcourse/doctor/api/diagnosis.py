"""`diagnose`: look closely at a few steps, and then undo them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ampcourse.doctor.api.arguments import checked_setup, require_count
from ampcourse.doctor.cures.search import try_cures
from ampcourse.doctor.evidence import Remedy
from ampcourse.doctor.examination import Examination
from ampcourse.doctor.loop.observer import Loop
from ampcourse.doctor.report import Finding, Report
from ampcourse.doctor.report.assembly import write_report
from ampcourse.doctor.schedule import Schedule
from ampcourse.doctor.undoing import Undoing
from ampcourse.tracing.saved_state import reshard


def diagnose(
    step: Callable[[], Any],
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    scaler: GradScaler | None = None,
    steps: int = 5,
) -> Report:
    """Call `step` several times, and report what goes wrong, where, why and how to fix it.

    `step` is one whole training step, or one forward pass for inference. It may draw a new batch
    each time. Model, gradients, optimizer, scheduler, scaler and random state are put back
    afterwards. With a DistributedDataParallel model, all ranks have to call this together.

    Args:
        step: A function without arguments.
        model: The whole model. It may be wrapped, compiled or in DDP.
        optimizer: The optimizer, or a list of them.
        scaler: The GradScaler, if there is one.
        steps: How often to call `step`.

    Example:
        >>> def step():
        ...     optimizer.zero_grad()
        ...     model(images).mean().backward()
        ...     optimizer.step()
        >>> print(ampcourse.diagnose(step, model, optimizer, steps=2))
    """
    if not callable(step) or isinstance(step, nn.Module):
        raise TypeError(
            f"step is a {type(step).__name__}. Give a function without arguments that runs one "
            "step, and then the model: diagnose(step, model, optimizer)."
        )
    optimizers = checked_setup(model, optimizer, scaler)
    require_count("steps", steps)
    reshard(model.modules())
    loop, undoing = Loop(finds_steps=False), Undoing(model, *optimizers, scaler)
    examination = Examination(loop, Schedule(), undoing=undoing)
    loop.add_model(model)
    for each in optimizers:
        loop.add_optimizer(each)
    try:
        with examination:
            _run(step, steps, examination)
        report = write_report(examination, try_cures(examination))
    finally:
        undoing.saved.restore()
    parallel = [m for m in model.modules() if isinstance(m, DistributedDataParallel)]
    if not parallel:
        return report
    faults = examination.conclusions().ranked()
    began_here = [fault.evidence.remedy is not Remedy.SEE_ANOTHER_RANK for fault in faults]
    return _with_all_ranks(report, began_here, parallel[0].process_group)


def _run(step: Callable[[], Any], steps: int, examination: Examination) -> None:
    # Also after the weights are ruined, since other ranks wait for this one in each step.
    for _ in range(steps):
        examination.loop.start_step()
        try:
            examination.note_result(step())
        except Exception as error:
            examination.end_last_step(error)
            if any(fault.is_acute for fault in examination.conclusions().ranked()):
                return
            raise  # No finding explains it, so it is a bug of its own.
        examination.loop.end_step()


def _with_all_ranks(report: Report, began_here: list[bool], group: Any) -> Report:
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, list(zip(report.findings, began_here, strict=True)), group)
    # Each rank's first finding comes before any rank's second.
    ranked = sorted(
        ((place, f, own) for pairs in gathered for place, (f, own) in enumerate(pairs)),
        key=lambda item: (item[0], item[1].step, item[1].rank),
    )
    findings = [finding for _, finding, _ in ranked]
    own = [finding for _, finding, is_own in ranked if is_own]
    by_fault: dict[Any, list[Finding]] = {}
    for finding in own or findings:
        by_fault.setdefault((finding.cause, finding.phase, finding.module), []).append(finding)
    merged = []
    for first, *others in by_fault.values():
        ranks = sorted({other.rank or 0 for other in others} - {first.rank})
        also = [f"The same happens on rank {', '.join(map(str, ranks))}."] if ranks else []
        merged.append(replace(first, consequences=(*first.consequences, *also)))
    return replace(report, findings=merged, rank=None)
