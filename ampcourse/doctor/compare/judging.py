"""Turn the recordings of the four runs into a verdict."""

import numpy as np

from ampcourse.doctor.compare.explaining import finding_for
from ampcourse.doctor.compare.likeness import comparable_steps
from ampcourse.doctor.compare.partings import (
    errors_of,
    first_loss_partings,
    result_partings,
    stored_partings,
)
from ampcourse.doctor.compare.recording import Recording, Runs
from ampcourse.doctor.compare.thresholds import LIMITS
from ampcourse.doctor.report.comparison import Comparison
from ampcourse.numerics.formats import SIXTEEN_BITS


@np.errstate(all="ignore")
def judge(runs: Runs, repeat: Recording) -> Comparison:
    """Compare the recorded runs. `repeat` is a second run as written."""
    written, wide, _ = runs
    steps, obstacle = comparable_steps(runs, repeat)
    outputs, losses = errors_of("outputs", runs, steps), errors_of("loss", runs, steps)
    partings, has_judged = stored_partings(runs, steps)
    partings += result_partings("outputs", *outputs) + result_partings("loss", *losses)
    partings = partings or first_loss_partings(*losses)
    partings.sort(key=lambda parting: parting.step)
    if not (obstacle or partings or has_judged):
        obstacle = (
            f"It takes {LIMITS.persistence} updates to judge, and fewer could be compared. Those "
            "that are skipped, unreadable or left to chance do not count."
        )
    # Without a GPU, a script may ask for 16 bits and not get them. Then nothing differs.
    computes = bool(wide.types) and any(outputs[0] + losses[0])
    stores = any(s.dtype in SIXTEEN_BITS for step in written.steps for s in step.stored.values())
    rounding_error = max(losses[1], default=0.0)
    return Comparison(
        [finding_for(partings, runs)] if partings else [],
        obstacle,
        {"as written": [s.loss for s in written.steps], "float32": [s.loss for s in wide.steps]},
        steps=steps,
        skipped=sum(bool(step.overflows) for step in written.steps[:steps]),
        loss_error=max(losses[0], default=0.0),
        rounding_error=rounding_error,
        used_16_bits=computes or stores,
        used_tf32=bool(written.tf32),
        is_chaotic=LIMITS.output_margin * rounding_error > LIMITS.chaos,
    )
