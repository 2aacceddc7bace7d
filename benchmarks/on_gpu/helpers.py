"""What each helper adds to a hand-written step under fp16 autocast."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import nn
from torch.optim import Optimizer

import ampcourse
from ampcourse import amp
from benchmarks.on_gpu import Check, Settings
from benchmarks.on_gpu.figures import record
from benchmarks.on_gpu.recipes import REHEARSAL_SIZES, SIZES
from benchmarks.timing import Variant, time_ratios

LossOf = Callable[[nn.Module], torch.Tensor]


def by_hand(model: nn.Module, optimizer: Optimizer, loss_of: LossOf) -> Variant:
    scaler = torch.GradScaler("cuda")

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = loss_of(model)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return step, nullcontext


def converted(model: nn.Module, optimizer: Optimizer, loss_of: LossOf) -> Variant:
    model, wrapped, _ = ampcourse.convert_to_torch_amp(model, optimizer, nn.CrossEntropyLoss())

    def step() -> None:
        wrapped.zero_grad()
        wrapped.backward(loss_of(model))
        wrapped.step()

    return step, nullcontext


def initialized(model: nn.Module, optimizer: Optimizer, loss_of: LossOf) -> Variant:
    model, optimizer = amp.initialize(model, optimizer, opt_level="O1")

    def step() -> None:
        optimizer.zero_grad()
        with amp.scale_loss(loss_of(model), optimizer) as scaled:
            scaled.backward()
        optimizer.step()

    return step, nullcontext


def guarded(model: nn.Module, optimizer: Optimizer, loss_of: LossOf) -> Variant:
    guard = ampcourse.Guard(model)
    return by_hand(model, optimizer, lambda model: guard(lambda: loss_of(model)))


def watched(model: nn.Module, optimizer: Optimizer, loss_of: LossOf) -> Variant:
    """Return the hand-written step under `watch`.

    Each turn begins a new watch, so its close first looks weigh more than in a long run.
    """
    return by_hand(model, optimizer, loss_of)[0], partial(ampcourse.watch, model, optimizer)


# The wrappers of 16-bit weights are among the recipes.
HELPERS = {
    "by hand": by_hand,
    "convert_to_torch_amp": converted,
    "amp.initialize": initialized,
    "Guard": guarded,
    "watch": watched,
}


def measure(size: dict[str, int], rounds: int, seconds_a_turn: float) -> dict[str, object]:
    train_set = ampcourse.data.text_windows(context=size["context"])[0]
    tokens, targets = next(ampcourse.data.batches(train_set, size["batch_size"], 1, device="cuda"))

    def loss_of(model: nn.Module) -> torch.Tensor:
        return nn.functional.cross_entropy(model(tokens).float().flatten(0, 1), targets.flatten())

    variants = {}
    for name, helper in HELPERS.items():
        torch.manual_seed(0)
        model = ampcourse.models.SmallGPT(size["width"], size["depth"], size["heads"]).cuda()
        variants[name] = helper(model, torch.optim.AdamW(model.parameters(), lr=1e-9), loss_of)
    seconds, ratios = time_ratios(variants, rounds, seconds_a_turn)
    return {"step_seconds": seconds, "ratios": ratios}


def measure_and_record(name: str, size: dict[str, int], settings: Settings) -> str:
    with settings.device():
        figures = measure(size, *((1, 1e-9) if settings.is_rehearsal else (5, 1.0)))
        record(settings.figures, f"helpers_{name}_gpt", figures)
    return ""


def checks(settings: Settings) -> dict[str, Check]:
    # Five of the large model would not fit on a T4.
    sizes = REHEARSAL_SIZES if settings.is_rehearsal else {n: SIZES[n] for n in ("small", "medium")}
    return {name: partial(measure_and_record, name, size, settings) for name, size in sizes.items()}
