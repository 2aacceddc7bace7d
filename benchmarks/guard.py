"""A healthy AMP step with Guard, against the same step without.

python benchmarks/guard.py
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from timing import Step, describe_machine, paired_ratios
from torch import nn
from torch.nn.functional import cross_entropy
from wrappers import BATCH_SIZE, DEVICE, IMAGES, LABELS, fresh

import ampcourse
from ampcourse.models import SmallCNN, SmallTransformer

TARGET = 1.03


def both_steps(build: Callable[[], nn.Module]) -> dict[str, Step]:
    model, optimizer, criterion = ampcourse.convert_to_torch_amp(*fresh(build), cross_entropy)

    def step(run: Callable[[Callable[[], torch.Tensor]], torch.Tensor]) -> None:
        optimizer.zero_grad()
        optimizer.backward(run(lambda: criterion(model(IMAGES), LABELS)))
        optimizer.step()

    return {
        "plain": partial(step, lambda fn: fn()),
        "guarded": partial(step, ampcourse.Guard(model)),
    }


def main() -> int:
    print(f"fp16 AMP, batches of {BATCH_SIZE}, Adam. {describe_machine()}\n")
    print("| Model | Unguarded | Guarded |\n| --- | --- | --- |")
    worst = 0.0
    with ampcourse.emulate_gpu() if DEVICE == "cpu" else nullcontext():
        for build in (SmallCNN, SmallTransformer):
            seconds, ratios = paired_ratios(partial(both_steps, build))
            print(f"| {build.__name__} | {1000 * seconds:.1f} ms | {ratios['guarded']:.3f} |")
            worst = max(worst, ratios["guarded"])
    print(f"\nWorst ratio {worst:.3f}, target {TARGET}")
    return 0 if worst <= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
