"""The ways to train whose memory can be estimated."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.optim import Optimizer

from ampcourse._names import did_you_mean
from ampcourse.emulation.gpus import Gpu
from ampcourse.precision.low_precision_weights import KahanUpdates, StochasticUpdates


@dataclass(frozen=True)
class Recipe:
    weights: torch.dtype | None  # None leaves each in the type in which it was loaded.
    autocast: torch.dtype | None = None
    wrap: Callable[[Optimizer], Optimizer] = lambda optimizer: optimizer

    def type_of(self, tensor: torch.Tensor) -> torch.dtype:
        """Autocast leaves what is frozen as it was loaded, such as the bf16 base under LoRA."""
        is_kept = not tensor.is_floating_point() or (self.autocast and not tensor.requires_grad)
        return tensor.dtype if is_kept else self.weights or tensor.dtype


RECIPES = {
    "fp32": Recipe(torch.float32),
    "fp16-mixed": Recipe(torch.float32, torch.float16),
    "bf16-mixed": Recipe(torch.float32, torch.bfloat16),
    "bf16-true": Recipe(torch.bfloat16),
    "as-loaded": Recipe(None),
    "bf16-kahan": Recipe(torch.bfloat16, wrap=KahanUpdates),
    "bf16-kahan-lean": Recipe(torch.bfloat16, wrap=partial(KahanUpdates, state_dtype="bf16")),
    "bf16-stochastic": Recipe(torch.bfloat16, wrap=StochasticUpdates),
    "bf16-stochastic-lean": Recipe(
        torch.bfloat16, wrap=partial(StochasticUpdates, state_dtype="bf16")
    ),
}


def usual_recipes(model: nn.Module, gpu: Gpu | None) -> list[str]:
    """Returns three common ones, the card's own, and what the model does if nothing is changed."""
    names = ["fp32", "bf16-mixed", "bf16-kahan"]
    if gpu and not gpu.has_bf16:
        names.insert(1, "fp16-mixed")
    types = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
    if types != {torch.float32}:
        names.append("bf16-true" if types == {torch.bfloat16} else "as-loaded")
    return names


def find_recipe(name: str) -> Recipe:
    if name not in RECIPES:
        raise ValueError(
            f"{name!r} is not a recipe.{did_you_mean(name, RECIPES)} Use {', '.join(RECIPES)}."
        )
    return RECIPES[name]
