"""A training step through the wrappers, against the hand-written loop and two other libraries.

python benchmarks/wrappers.py
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec

import torch
from timing import Step, describe_machine, paired_ratios
from torch import nn
from torch.nn.functional import cross_entropy
from waits import count_waits

import ampcourse
from ampcourse import amp
from ampcourse.models import SmallCNN, SmallTransformer
from ampcourse.numerics.formats import SIXTEEN_BITS

TARGET, BATCH_SIZE = 1.03, 32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IMAGES, LABELS = (tensor.to(DEVICE, copy=True) for tensor in ampcourse.data.mnist()[0][:BATCH_SIZE])


def by_hand(model: nn.Module, optimizer: torch.optim.Optimizer, dtype: torch.dtype) -> Step:
    scaler = torch.amp.GradScaler(DEVICE, enabled=dtype == torch.float16)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(DEVICE, dtype):
            loss = cross_entropy(model(IMAGES), LABELS)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return step


def usual_step(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    backward: Callable[[torch.Tensor], object],
    criterion: Callable[..., torch.Tensor] = cross_entropy,
) -> Step:
    def step() -> None:
        optimizer.zero_grad()
        backward(criterion(model(IMAGES), LABELS))
        optimizer.step()

    return step


def torch_amp(model: nn.Module, optimizer: torch.optim.Optimizer, dtype: torch.dtype) -> Step:
    model, wrapped, criterion = ampcourse.convert_to_torch_amp(
        model, optimizer, cross_entropy, {"dtype": dtype}
    )
    return usual_step(model, wrapped, wrapped.backward, criterion)


def apex(
    model: nn.Module, optimizer: torch.optim.Optimizer, dtype: torch.dtype, level: str = "O1"
) -> Step:
    model, optimizer = amp.initialize(model, optimizer, opt_level=level, dtype=dtype)

    def backward(loss: torch.Tensor) -> None:
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()

    return usual_step(model, optimizer, backward)


def accelerate(model: nn.Module, optimizer: torch.optim.Optimizer, dtype: torch.dtype) -> Step:
    from accelerate import Accelerator

    accelerator = Accelerator(mixed_precision="bf16")
    return usual_step(*accelerator.prepare(model, optimizer), accelerator.backward)


def lightning_fabric(
    model: nn.Module, optimizer: torch.optim.Optimizer, dtype: torch.dtype
) -> Step:
    from lightning_fabric import Fabric

    fabric = Fabric(accelerator=DEVICE, devices=1, precision="bf16-mixed")
    return usual_step(*fabric.setup(model, optimizer), fabric.backward)


def fresh(build: Callable[[], nn.Module]) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = build().to(DEVICE)
    # So low a rate that all variants go on computing with the same numbers.
    return model, torch.optim.Adam(model.parameters(), lr=1e-9)


def fresh_steps(
    ways: list[Callable[..., Step]], build: Callable[[], nn.Module], dtype: torch.dtype
) -> dict[str, Step]:
    return {way.__name__: way(*fresh(build), dtype) for way in ways}


def waits_of(way: Callable[..., Step], guarded: bool = False) -> float:
    """The mean over 100 fp16 steps with a fused optimizer."""
    model = SmallCNN().to(DEVICE)
    step = way(model, torch.optim.Adam(model.parameters(), fused=True), torch.float16)
    if guarded:
        ampcourse.Guard(model).attach()
    with ampcourse.emulate_gpu() if DEVICE == "cpu" else nullcontext():
        return sum(count_waits(step) for _ in range(100)) / 100


def main() -> int:
    waits = {way.__name__: waits_of(way) for way in (by_hand, torch_amp, apex)}
    print(f"Waits for the device in a step: {waits}, with a Guard {waits_of(torch_amp, True)}\n")
    others = [way for way in (accelerate, lightning_fabric) if find_spec(way.__name__)]
    ways = [by_hand, torch_amp, apex, *others]
    print(f"Batches of {BATCH_SIZE}, Adam. {describe_machine()}\n")
    print(f"| Model | Type | {' | '.join(way.__name__ for way in ways)} |")
    print("|" + " --- |" * (len(ways) + 2))
    worst = 0.0
    for build in (SmallCNN, SmallTransformer):
        for dtype in SIXTEEN_BITS:
            usable = [way for way in ways if dtype == torch.bfloat16 or way not in others]
            with ampcourse.emulate_gpu() if DEVICE == "cpu" else nullcontext():
                seconds, ratios = paired_ratios(partial(fresh_steps, usable, build, dtype))
            cells = [f"{ratios[w.__name__]:.3f}" if w in usable else "" for w in ways[1:]]
            print(f"| {build.__name__} | {dtype} | {1000 * seconds:.1f} ms | {' | '.join(cells)} |")
            worst = max(worst, ratios["torch_amp"], ratios["apex"])
    print(f"\nWorst ratio of ours {worst:.3f}, target {TARGET}")
    return 0 if worst <= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
