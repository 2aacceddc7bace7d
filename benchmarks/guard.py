"""A healthy AMP step with Guard, against the same step without.

python benchmarks/guard.py
"""

import argparse
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from timing import Step, describe_machine, paired_ratios
from torch import nn
from torch.nn.functional import cross_entropy
from wrappers import DEVICE, fresh

import ampcourse
from ampcourse.models import SmallCNN, SmallTransformer

TARGET = 1.03


def both_steps(build: Callable[[], nn.Module], batch_size: int) -> dict[str, Step]:
    images, labels = (tensor.to(DEVICE) for tensor in ampcourse.data.mnist()[0][:batch_size])
    model, optimizer, criterion = ampcourse.convert_to_torch_amp(*fresh(build), cross_entropy)

    def step(run: Callable[[Callable[[], torch.Tensor]], torch.Tensor]) -> None:
        optimizer.zero_grad()
        optimizer.backward(run(lambda: criterion(model(images), labels)))
        optimizer.step()

    return {
        "plain": partial(step, lambda fn: fn()),
        "guarded": partial(step, ampcourse.Guard(model)),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=128)
    size = parser.parse_args().batch_size
    print(f"fp16 AMP, batches of {size}, Adam. {describe_machine()}\n")
    print("| Model | Unguarded | Guarded |\n| --- | --- | --- |")
    worst = 0.0
    with ampcourse.emulate_gpu() if DEVICE == "cpu" else nullcontext():
        for build in (SmallCNN, SmallTransformer):
            seconds, ratios = paired_ratios(partial(both_steps, build, size), rebuilds=4)
            print(f"| {build.__name__} | {1000 * seconds:.1f} ms | {ratios['guarded']:.3f} |")
            worst = max(worst, ratios["guarded"])
    print(f"\nWorst ratio {worst:.3f}, target {TARGET}")
    return 0 if worst <= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
