"""`estimate_memory`: the bytes that a training step needs under each recipe."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from ampcourse.emulation.gpus import DEFAULT_GPU, Gpu, find_gpu, find_gpu_or_size
from ampcourse.emulation.switch import emulated_gpu
from ampcourse.planning.budgets import NO_BF16, Budgets
from ampcourse.planning.fake_step import MakeOptimizer, Training, measure
from ampcourse.planning.recipes import RECIPES, find_recipe, usual_recipes
from ampcourse.precision.model import policy_of
from ampcourse.precision.naming import unwrap


def estimate_memory(
    model: nn.Module,
    loss_of: Callable[[Any], Any],
    optimizer: MakeOptimizer | None = torch.optim.AdamW,
    recipes: Iterable[str] | str | None = None,
    *,
    for_gpu: str | float | bool = False,
    frozen_bits: int | None = None,
    accumulation: int = 1,
) -> Budgets:
    """Return the bytes that a step needs under each recipe, found without allocating them.

    Args:
        model: As it will be trained: frozen weights, checkpointing and `train()` all count. Build
            a large one under `torch.device("meta")`. Its frozen layers may be quantised.
        loss_of: Takes a copy of the model, and returns the loss of one batch.
        optimizer: A class, or a function that makes one from the weights. None means inference.
        recipes: Names, such as "fp32" or "bf16-mixed". docs/planning.md lists them and the default.
        for_gpu: A card's name, such as "t4", or its size in GB. True means any recent card.
        frozen_bits: 4 or 8, to count the frozen linear layers as if they were quantised.
        accumulation: The number of batches whose gradients are added up for one update.

    Example:
        >>> budgets = ampcourse.estimate_memory(model, lambda m: m(images).mean(), for_gpu="t4")
        >>> print(budgets["fp16-mixed"].needed, budgets["fp16-mixed"].fits)
    """
    model = unwrap(model)
    _require_usable(model, optimizer)
    if frozen_bits not in (None, 4, 8):
        raise ValueError(f"frozen_bits is {frozen_bits!r}. Use 4, 8 or None.")
    if isinstance(accumulation, bool) or not isinstance(accumulation, int) or accumulation < 1:
        raise ValueError(f"accumulation is {accumulation!r}. Use a whole number, 1 or more.")
    card = None if isinstance(for_gpu, bool | None) else find_gpu_or_size(for_gpu)
    names = [recipes] if isinstance(recipes, str) else recipes
    chosen = {
        name: find_recipe(name) for name in (usual_recipes(model, card) if names is None else names)
    }
    if not chosen:
        raise ValueError(f"recipes is empty. Choose from {', '.join(RECIPES)}.")

    device = next(model.parameters()).device.type
    imitated = card
    if not card and (emulated_gpu() if device == "cuda" else for_gpu):
        imitated = find_gpu(emulated_gpu() or DEFAULT_GPU)
    budgets = Budgets()
    budgets.assumptions = _assumptions(card, imitated, device)
    if optimizer and not model.training:
        budgets.assumptions += (
            " The model is in evaluation mode, where dropout keeps no mask and transformers does "
            "not checkpoint. Call model.train() first."
        )
    for name, recipe in chosen.items():
        training = Training(recipe, optimizer, imitated, frozen_bits, accumulation > 1)
        budget = measure(model, loss_of, training).budget
        budgets[name] = budget.on(card) if imitated or device == "cuda" else budget
    return budgets


def _assumptions(card: Gpu | None, imitated: Gpu | None, device: str) -> str:
    if card:
        usable = card.total_memory / 1e9
        text = f"For the {card.title}, on which a program can use about {usable:.1f} GB."
        return text if card.has_bf16 else f"{text} {NO_BF16}"
    if imitated:
        return "For CUDA's kernels, imitated: its autocast, dropout and attention."
    if device == "cuda":
        return "For the kernels of the device cuda."
    device = "cpu" if device == "meta" else device
    return f'For the kernels of the device {device}. For a GPU, name it, as in for_gpu="t4".'


def _require_usable(model: nn.Module, optimizer: MakeOptimizer | None) -> None:
    if not (optimizer is None or callable(optimizer)):
        raise TypeError(
            f"optimizer is a {type(optimizer).__name__} object, but each recipe needs a new one. "
            "Give its class, or a function: lambda weights: torch.optim.SGD(weights, momentum=0.9)"
        )
    if next(model.parameters(), None) is None:
        raise ValueError("The model has no weights.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("The model has lazy weights, whose shape is not known. Run it once first.")
    if optimizer and not any(weight.requires_grad for weight in model.parameters()):
        raise ValueError(
            "All of the model's weights are frozen. For inference, use optimizer=None."
        )
    if policy_of(model):
        raise ValueError("Estimate before amp.initialize, since each recipe sets its own types.")
