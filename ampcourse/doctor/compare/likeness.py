"""Decide for how long the runs were alike in all but their arithmetic."""

import math

import numpy as np

from ampcourse.doctor.compare.distances import relative_error
from ampcourse.doctor.compare.recording import Recording, Runs
from ampcourse.doctor.compare.thresholds import LIMITS

_UNSEEDED = (
    "It may draw from a generator without a seed, read the clock or what an earlier run wrote, or "
    "use kernels that are not deterministic."
)


def comparable_steps(runs: Runs, repeat: Recording) -> tuple[int, str]:
    """Return how many steps can be compared, and the obstacle that ended them, if any."""
    if obstacle := _unlike_start(runs, repeat):
        return 0, obstacle
    written, wide, control = runs
    for done, ours in enumerate(written.steps):
        for name, run in (("float32", wide), ("control", control), ("repeated", repeat)):
            if done == len(run.steps):
                return done, f"The {name} run {run.failure or 'ended'} in step {done + 1}."
        exact, rounded, again = wide.steps[done], control.steps[done], repeat.steps[done]
        if not math.isfinite(exact.loss) and (math.isfinite(ours.loss) or not exact.overflows):
            return done, f"The loss of step {done + 1} is not finite in float32."
        # The control cannot set this limit, since it is as unrepeatable as the script.
        change = relative_error(np.array([again.loss]), np.array([ours.loss]))
        if max(change, relative_error(again.inputs, ours.inputs)) > LIMITS.repeat_error:
            return done, f"Two runs of the script differ in step {done + 1}. {_UNSEEDED}"
        # Inputs may come from a model, and are then rounded too.
        of_inputs = relative_error(rounded.inputs, exact.inputs)
        allowed = max(LIMITS.output_margin * of_inputs, LIMITS.other_values)
        if np.isfinite(ours.inputs).all() and relative_error(ours.inputs, exact.inputs) > allowed:
            return done, f"The model gets other inputs in step {done + 1} of the float32 run."
    return len(written.steps), written.failure and f"The run as written {written.failure}."


def _unlike_start(runs: Runs, repeat: Recording) -> str:
    for slot, ours in runs.written.initial.items():
        if relative_error(repeat.initial.get(slot, ours).values, ours.values) > LIMITS.repeat_error:
            return f"The script starts with another {slot.name} in each run. {_UNSEEDED}"
        exact = runs.wide.initial.get(slot, ours).values
        # A constant that 16 bits turn into inf or 0 is a harm, and no obstacle.
        has_survived = np.isfinite(ours.values).all() and ours.values.any()
        if has_survived and relative_error(ours.values, exact) > LIMITS.other_values:
            return f"The float32 run starts with another {slot.name}."
    return ""
