"""Run one check without the others, so that a test shows what that check finds."""

from ampcourse.doctor.examination import Examination
from ampcourse.doctor.loop.observer import Loop
from ampcourse.doctor.report.assembly import write_report
from ampcourse.doctor.schedule import Schedule


def alone(checks, training, steps=3):
    """`training` is (model, optimizer, step). It returns the report."""
    model, optimizer, step = training
    loop = Loop(finds_steps=False)
    examination = Examination(loop, Schedule(), checks if type(checks) is tuple else [checks])
    loop.add_model(model)
    if optimizer:
        loop.add_optimizer(optimizer)
    with examination:
        for _ in range(steps):
            loop.start_step()
            try:
                examination.note_result(step())
            except (RuntimeError, ValueError, AssertionError) as error:
                examination.end_last_step(error)
                break
            loop.end_step()
    return write_report(examination)


def places(report):
    return [(finding.cause, finding.phase, finding.module) for finding in report.findings]


def is_quiet(report):
    return not (report.findings or report.error)
