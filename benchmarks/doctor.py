"""A healthy fp16 AMP step under the doctor and under two other tools, against the plain step.

pip install transformers    # for DebugUnderflowOverflow, and for this benchmark only
python benchmarks/doctor.py            # time
python benchmarks/doctor.py growth     # time and memory at ten times the size
"""

import argparse
import copy
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib.util import find_spec

import torch
from allocator import peak_bytes
from timing import Step, describe_machine
from torch import nn
from torch.nn.functional import cross_entropy
from wrappers import DEVICE

import ampcourse
from ampcourse.models import SmallCNN, SmallTransformer

WATCH_TARGET, DEEP_TARGET = 2, 6
# One whole period of watch, so that its close looks are paid for, and the first few on top.
WATCHED_STEPS, OTHER_STEPS = 64, 5

Training = tuple[nn.Module, torch.optim.Optimizer, Step]


def training(model: nn.Module, batch_size: int) -> Training:
    model = copy.deepcopy(model).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=1024)
    images, labels = (t.to(DEVICE) for t in ampcourse.data.mnist()[0][:batch_size])

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(DEVICE, dtype=torch.float16):
            loss = cross_entropy(model(images), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    step()
    return model, optimizer, step


def loop(step: Step, count: int, context: Callable[[], AbstractContextManager[object]]) -> None:
    with context():
        for _ in range(count):
            step()


def variants(model: nn.Module, batch_size: int) -> dict[str, tuple[Step, int]]:
    """Return the runs to time, each with its number of steps. They include set-up and report."""
    model, optimizer, step = training(model, batch_size)
    watch = partial(ampcourse.watch, model, optimizer)
    found = {
        "plain": (partial(loop, step, OTHER_STEPS, nullcontext), OTHER_STEPS),
        "watch": (partial(loop, step, WATCHED_STEPS, watch), WATCHED_STEPS),
        "diagnose": (partial(ampcourse.diagnose, step, model, optimizer), 5),
        "detect_anomaly": (
            partial(loop, step, OTHER_STEPS, torch.autograd.detect_anomaly),
            OTHER_STEPS,
        ),
    }
    if find_spec("transformers"):
        from transformers.debug_utils import DebugUnderflowOverflow

        hooked, _, hooked_step = training(model, batch_size)
        DebugUnderflowOverflow(hooked)
        found["DebugUnderflowOverflow"] = (
            partial(loop, hooked_step, OTHER_STEPS, nullcontext),
            OTHER_STEPS,
        )
    return found


def seconds_a_step(runs: dict[str, tuple[Step, int]], rounds: int) -> dict[str, float]:
    """Return the median time of a step for each variant.

    The variants take turns. Each turn is a mean, so that no rare, slow step is left out.
    """
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, (run, count) in runs.items():
            started = time.perf_counter()
            run()
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            times[name].append((time.perf_counter() - started) / count)
    return {name: statistics.median(values) for name, values in times.items()}


def compare_tools(batch_size: int, rounds: int) -> bool:
    holds = True
    for number, make in enumerate((SmallCNN, SmallTransformer)):
        seconds = seconds_a_step(variants(make(), batch_size), rounds)
        plain = seconds.pop("plain")
        if number == 0:
            print(f"| Model | Plain | {' | '.join(seconds)} |\n{'| --- ' * (2 + len(seconds))}|")
        ratios = " | ".join(f"{value / plain:.2f}" for value in seconds.values())
        print(f"| {make.__name__} | {plain * 1000:.0f} ms | {ratios} |")
        holds &= seconds["watch"] <= WATCH_TARGET * plain
        holds &= seconds["diagnose"] <= DEEP_TARGET * plain
    print(f"\nTargets: {WATCH_TARGET} for watch, {DEEP_TARGET} for diagnose")
    return holds


def stack(blocks: int) -> nn.Module:
    block = [nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU()]
    layers = [copy.deepcopy(layer) for _ in range(blocks) for layer in block]
    return nn.Sequential(
        nn.Flatten(),
        nn.Unflatten(1, (4, 196)),
        nn.Linear(196, 256),
        *layers,
        nn.Flatten(),
        nn.Linear(1024, 10),
    )


def compare_sizes(batch_size: int, rounds: int) -> bool:
    figures = []
    for model in (stack(4), stack(49)):
        runs = variants(model, batch_size)
        runs = {name: runs[name] for name in ("plain", "watch", "diagnose")}
        model, optimizer, step = training(model, batch_size)
        short_runs = {
            "plain": partial(loop, step, 3, nullcontext),
            "watch": partial(loop, step, 3, partial(ampcourse.watch, model, optimizer)),
            "diagnose": partial(ampcourse.diagnose, step, model, optimizer, steps=3),
        }
        size = sum(weight.numel() for weight in model.parameters())
        memory = {name: peak_bytes(run, DEVICE) for name, run in short_runs.items()}
        figures.append((size, seconds_a_step(runs, rounds), memory))
    (size, seconds, memory), (large_size, large_seconds, large_memory) = figures
    growth, holds = large_size / size, True
    print(f"From {size:,} to {large_size:,} parameters, {growth:.1f} times as many.\n")
    print(
        "| Variant | Time grows | Peak memory grows | Peak against plain |\n" + "| --- " * 4 + "|"
    )
    for name in seconds:
        times, space = large_seconds[name] / seconds[name], large_memory[name] / memory[name]
        against_plain = large_memory[name] / large_memory["plain"]
        print(f"| {name} | {times:.1f} | {space:.1f} | {against_plain:.1f} |")
        # The plain step may itself grow faster than the weights, as the caches overflow.
        holds &= times <= 1.1 * max(growth, large_seconds["plain"] / seconds["plain"])
        holds &= name == "plain" or space <= 1.1 * growth
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("time", "growth"), nargs="?", default="time")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Anomaly Detection")
    torch.manual_seed(0)
    print(f"fp16 AMP, batches of {arguments.batch_size}, Adam. {describe_machine()}\n")
    compare = compare_tools if arguments.what == "time" else compare_sizes
    with ampcourse.emulate_gpu() if DEVICE == "cpu" else nullcontext():
        return 0 if compare(arguments.batch_size, arguments.rounds) else 1


if __name__ == "__main__":
    sys.exit(main())
