"""Time and peak memory of each recipe on three sizes of GPT."""

import gc
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampcourse
from ampcourse.planning.recipes import RECIPES, Recipe
from benchmarks.on_gpu import Check, Settings
from benchmarks.on_gpu.figures import record

SIZES = {
    "small": {"width": 64, "depth": 2, "heads": 4, "context": 64, "batch_size": 32},
    "medium": {"width": 512, "depth": 6, "heads": 8, "context": 256, "batch_size": 32},
    "large": {"width": 1024, "depth": 12, "heads": 16, "context": 512, "batch_size": 16},
}
REHEARSAL_SIZES = {"tiny": {"width": 16, "depth": 1, "heads": 2, "context": 8, "batch_size": 8}}
MEASURED = {
    "fp32": RECIPES["fp32"],
    "tf32": RECIPES["fp32"],
    "fp16-mixed": RECIPES["fp16-mixed"],
    "bf16-mixed": RECIPES["bf16-mixed"],
    "bf16-mixed-checkpointed": RECIPES["bf16-mixed"],
    "fp16-masters": Recipe(
        torch.float16, wrap=partial(ampcourse.MasterWeights, loss_scale="dynamic")
    ),
    "bf16-kahan": RECIPES["bf16-kahan"],
    "bf16-stochastic": RECIPES["bf16-stochastic"],
}


def make_step(recipe: str, size: dict[str, int]) -> Callable[[], torch.Tensor]:
    chosen = MEASURED[recipe]
    weights, autocast = chosen.weights, chosen.autocast
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = ampcourse.models.SmallGPT(size["width"], size["depth"], size["heads"]).to(weights)
    if recipe.endswith("checkpointed"):
        for block in model.blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    train_set = ampcourse.data.text_windows(context=size["context"])[0]
    tokens, targets = next(ampcourse.data.batches(train_set, size["batch_size"], 1, device="cuda"))
    plain = torch.optim.AdamW(model.parameters(), lr=1e-5)
    optimizer: Any = chosen.wrap(plain)
    scaler = torch.GradScaler("cuda", enabled=autocast == torch.float16)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast("cuda", autocast, enabled=autocast is not None):
            loss = nn.functional.cross_entropy(
                model(tokens).float().flatten(0, 1), targets.flatten()
            )
        if optimizer is not plain:
            optimizer.backward(loss)
        else:
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return step


def measure(recipe: str, size: dict[str, int]) -> dict[str, float]:
    gc.collect()
    others = torch.cuda.memory_allocated()
    torch.set_float32_matmul_precision("high" if recipe == "tf32" else "highest")
    step = make_step(recipe, size)
    first_loss = step().item()
    for _ in range(4):  # A scaler may skip these, and kernels are chosen in them.
        step()
    torch.cuda.reset_peak_memory_stats()
    seconds = []
    for _ in range(7):
        torch.cuda.synchronize()
        started = time.perf_counter()
        loss = step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    torch.set_float32_matmul_precision("highest")
    return {
        "step_seconds": statistics.median(seconds),
        "peak_bytes": torch.cuda.max_memory_allocated() - others,
        "first_loss": first_loss,
        "last_loss": loss.item(),
    }


def measure_all(size: dict[str, int]) -> dict[str, dict[str, float]]:
    """Measure each recipe. They take turns, so that a card that warms up slows them all alike."""
    rounds = [{recipe: measure(recipe, size) for recipe in MEASURED} for _ in range(3)]
    return {
        recipe: {key: statistics.median(each[recipe][key] for each in rounds) for key in figures}
        for recipe, figures in rounds[0].items()
    }


def mismatch_in(figures: dict[str, dict[str, float]]) -> str:
    """Name the recipes that did not compute what fp32 did, or did not learn."""
    return "; ".join(
        f"{recipe} goes from a loss of {own['first_loss']:.3f} to {own['last_loss']:.3f}"
        for recipe, own in figures.items()
        if not math.isclose(own["first_loss"], figures["fp32"]["first_loss"], rel_tol=0.03)
        or not own["last_loss"] < own["first_loss"]
    )


def measure_and_record(name: str, size: dict[str, int], settings: Settings) -> str:
    with settings.device():
        figures = measure_all(size)
        if problem := mismatch_in(figures):
            return problem
        with torch.device("meta"):
            model = ampcourse.models.SmallGPT(size["width"], size["depth"], size["heads"])
        weights = sum(weight.numel() for weight in model.parameters())
        record(settings.figures, f"{name}_gpt", size | {"weights": weights, "recipes": figures})
    return ""


def checks(settings: Settings) -> dict[str, Check]:
    sizes = REHEARSAL_SIZES if settings.is_rehearsal else SIZES
    return {name: partial(measure_and_record, name, size, settings) for name, size in sizes.items()}
