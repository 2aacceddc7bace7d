"""The peak memory of real architectures, against what `estimate_memory` says beforehand."""

import gc
from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torchvision import models

import ampcourse
from ampcourse.planning.recipes import RECIPES
from benchmarks.on_gpu import Check, Settings
from benchmarks.on_gpu.figures import record

ERROR_ALLOWED = 0.1
MEASURED = ("fp32", "fp16-mixed", "bf16-mixed")
Architecture = tuple[Callable[[], nn.Module], Callable[[], torch.Tensor]]


def images(count: int, size: int = 224) -> torch.Tensor:
    return torch.zeros(count, 3, size, size, device="cuda")


def tokens(count: int, length: int) -> torch.Tensor:
    return torch.zeros(count, length, dtype=torch.long, device="cuda")


ARCHITECTURES: dict[str, Architecture] = {
    "resnet50": (models.resnet50, partial(images, 32)),
    "mobilenet_v3_large": (models.mobilenet_v3_large, partial(images, 64)),
    "convnext_tiny": (models.convnext_tiny, partial(images, 32)),
    "vit_b_16": (models.vit_b_16, partial(images, 32)),
    "gpt": (partial(ampcourse.models.SmallGPT, 768, 12, 12), partial(tokens, 8, 512)),
}
FOR_A_REHEARSAL: dict[str, Architecture] = {
    "gpt": (partial(ampcourse.models.SmallGPT, 16, 1, 2), partial(tokens, 2, 8))
}


def measure(architecture: Architecture, recipe: str) -> dict[str, int]:
    build, make_batch = architecture

    def loss_of(model: nn.Module) -> torch.Tensor:
        return model(make_batch()).float().mean()

    gc.collect()
    torch.cuda.empty_cache()
    others = torch.cuda.memory_allocated()
    model = build().cuda()
    estimate = ampcourse.estimate_memory(model, loss_of, recipes=recipe)[recipe].peak
    optimizer, dtype = torch.optim.AdamW(model.parameters()), RECIPES[recipe].autocast
    for _ in range(3):  # The first step makes the optimizer's state, and chooses the kernels.
        optimizer.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            loss = loss_of(model)
        loss.backward()
        optimizer.step()
    return {
        "estimated_bytes": estimate,
        "peak_bytes": torch.cuda.max_memory_allocated() - others,
        "reserved_bytes": torch.cuda.max_memory_reserved(),
    }


def mismatch_in(figures: dict[str, dict[str, int]]) -> str:
    return "; ".join(
        f"{recipe} takes {own['peak_bytes']:,} bytes, not {own['estimated_bytes']:,}"
        for recipe, own in figures.items()
        if abs(own["estimated_bytes"] / own["peak_bytes"] - 1) > ERROR_ALLOWED
    )


def measure_and_record(name: str, architecture: Architecture, settings: Settings) -> str:
    with settings.device():
        figures = {recipe: measure(architecture, recipe) for recipe in MEASURED}
        record(settings.figures, f"memory_{name}", figures)
    return "" if settings.is_rehearsal else mismatch_in(figures)  # The stand-in counts too little.


def checks(settings: Settings) -> dict[str, Check]:
    chosen = FOR_A_REHEARSAL if settings.is_rehearsal else ARCHITECTURES
    return {
        name: partial(measure_and_record, name, each, settings) for name, each in chosen.items()
    }
