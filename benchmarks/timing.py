"""Time several variants side by side, so that a change in the machine's load hits them all."""

import platform
import random
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

import torch

Step = Callable[[], object]
Variant = tuple[Step, Callable[[], AbstractContextManager[object]]]


def time_ratios(
    variants: Mapping[str, Variant], rounds: int = 15, seconds_a_turn: float = 0.1
) -> tuple[float, dict[str, float]]:
    """Return the first variant's seconds a step, and each variant's time divided by that one's.

    A variant is a step and the context to run it in. The variants take turns, and a ratio is the
    median over the rounds.
    """
    seconds: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(rounds):
        for name, (step, context) in variants.items():
            with context():
                step()
                seconds[name].append(_typical_seconds(step, seconds_a_turn))
    baseline = next(iter(seconds.values()))
    ratios = {
        name: statistics.median(own / base for own, base in zip(times, baseline, strict=True))
        for name, times in seconds.items()
    }
    return statistics.median(baseline), ratios


def paired_ratios(
    make_steps: Callable[[], Mapping[str, Step]], rebuilds: int = 6, rounds: int = 25
) -> tuple[float, dict[str, float]]:
    """Compare the variants' times as `time_ratios` does, but to within a per cent or so.

    The variants alternate step by step in a shuffled order. They are built several times, because
    where a model happens to lie in memory changes its speed by more than we want to measure.
    """
    order, samples = random.Random(0), []
    for _ in range(rebuilds):
        steps = make_steps()
        for round_number in range(-5, rounds):
            shuffled = order.sample(list(steps), len(steps))
            seconds = {name: _typical_seconds(steps[name], 1e-9) for name in shuffled}
            if round_number >= 0:  # The first ones warm up.
                samples.append(seconds)
    first = next(iter(steps))
    ratios = {name: statistics.median(s[name] / s[first] for s in samples) for name in steps}
    return statistics.median(s[first] for s in samples), ratios


def _typical_seconds(step: Step, budget: float) -> float:
    times: list[float] = []
    while sum(times) < budget:
        started = time.perf_counter()
        step()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def describe_machine() -> str:
    return (
        f"{platform.system()} {platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, "
        f"{torch.get_num_threads()} threads, torch {torch.__version__}"
    )
