"""Count the hits and the false alarms of `doctor --compare`.

python benchmarks/comparison.py [--steps N] [--seeds N ...] [--models NAME ...] [WORDS]

WORDS keeps only the recipes whose name has them. It exits with 1 after a false alarm.
"""

import argparse
import math
import sys
from collections import Counter
from contextlib import suppress
from itertools import product
from pathlib import Path

from ampcourse.doctor.compare import Comparison
from ampcourse.doctor.compare.jobs import Job, record
from ampcourse.doctor.compare.recording import Recording
from ampcourse.doctor.compare.runs import compare_runs

TRAIN = Path(__file__).parents[1] / "tests" / "doctor" / "drifting" / "train.py"
HEALTHY = {
    "fp16 autocast with a scaler": "--autocast fp16 --scaler",
    "bf16 autocast": "--autocast bf16",
    "bf16 autocast, Adam at 0.05": "--autocast bf16 --rate 0.05",
    "fp16 autocast, SGD at 0.5": "--autocast fp16 --scaler --optimizer sgd --rate 0.5",
    "KahanUpdates at 2e-5": "--weights bf16 --updates kahan --rate 2e-5",
    "StochasticUpdates at 2e-5": "--weights bf16 --updates stochastic --rate 2e-5",
    "StochasticUpdates at 1e-3": "--weights bf16 --updates stochastic",
}
HARMED = {
    "bf16 weights at 1e-5": "--weights bf16 --rate 1e-5",
    "bf16 moving average": "--autocast bf16 --average bf16",
    "bf16 second moment after a spike": "--optimizer handmade --moment bf16 --spike 100",
    "bf16 second moment, steady": "--optimizer handmade --moment bf16",
    "bf16 weight decay of 1": "--weights bf16 --decay 1",
    "bf16 weight decay of 0.1": "--weights bf16 --decay 0.1",
    "fp16 without a scaler, loss times 1e-5": "--autocast fp16 --loss-factor 1e-5",
    "the whole loop under autocast": "--autocast bf16 --stale",
}


class _Stop(BaseException):
    pass


def in_this_process(job: Job) -> Recording:
    """Record a job without a fresh process, which suits a script that has no global state."""
    recordings = []

    def stop(recording: Recording) -> None:
        recordings.append(recording)
        raise _Stop

    with suppress(_Stop):
        recordings.append(record(job, stop))
    return recordings[0]


def compare(arguments: str, steps: int, script: Path = TRAIN, gpu: str | None = None) -> Comparison:
    return compare_runs(Job(script, arguments.split(), steps, gpu), in_this_process)


def outcome(comparison: Comparison) -> str:
    if not all(map(math.isfinite, comparison.losses["as written"])):
        return "NaN"  # No false alarm, even where the recipe was meant to be healthy
    if comparison.findings:
        return comparison.findings[0].cause
    return "obstacle" if comparison.obstacle else "quiet"


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("words", nargs="?", default="")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--models", nargs="+", default=["mlp", "cnn", "transformer"])
    options = parser.parse_args()
    false_alarms = 0
    for name, recipe in (HEALTHY | HARMED).items():
        if options.words in name:
            results = [
                compare(f"{recipe} --model {model} --seed {seed}", options.steps)
                for model, seed in product(options.models, options.seeds)
            ]
            alarms = [result for result in results if result.findings and outcome(result) != "NaN"]
            false_alarms += len(alarms) if name in HEALTHY else 0
            counts = ", ".join(f"{n} {kind}" for kind, n in Counter(map(outcome, results)).items())
            print(f"{'healthy' if name in HEALTHY else 'harmed':<8}{name:<40}{counts}", flush=True)
    return int(false_alarms > 0)


if __name__ == "__main__":
    sys.exit(main())
