"""Judge the type in which the trained weights are stored, which autocast does not change."""

from typing import NamedTuple

import torch
from torch import nn

from ampcourse.planning.audits import percent
from ampcourse.planning.surveys import sample
from ampcourse.tracing.measures import type_name
from ampcourse.tracing.tensors import is_narrow

_LEAST_KEPT = 0.7
_FP16_FAILS = "In float16, Adam's eps is zero and GradScaler refuses the gradients."
_CURE = (
    "Load the model with dtype=torch.float32, or call model.float(). To keep 16-bit weights, wrap "
    "the optimizer in ampcourse.KahanUpdates."
)


class Storage(NamedTuple):
    kept: float  # The share of an update that arrives in the weights
    obstacle: str


def judge_storage(model: nn.Module, learning_rate: float) -> Storage:
    """Adam changes each weight by about the learning rate, and in its first step by just that."""
    trained = [weight for weight in model.parameters() if weight.requires_grad and weight.numel()]
    if not (narrow := list(filter(is_narrow, trained))):
        return Storage(1.0, "")
    lost = sum(weight.numel() * (1 - _kept(weight, learning_rate)) for weight in narrow)
    kept = 1 - lost / sum(weight.numel() for weight in trained)
    types = {weight.dtype for weight in narrow}
    stored = f"Weights that train are stored in {' and '.join(sorted(map(type_name, types)))}"
    if torch.float16 in types:
        return Storage(kept, f"{stored}. {_FP16_FAILS} {_CURE}")
    if kept < _LEAST_KEPT:
        arrives = f"at a rate of {learning_rate:g} only {percent(kept)} of Adam's update arrives"
        return Storage(kept, f"{stored}, so {arrives}. {_CURE}")
    return Storage(kept, "")


def _kept(weight: torch.Tensor, change: float) -> float:
    values = sample(weight)
    up, down = ((values + sign * change).to(weight.dtype).float() for sign in (1, -1))
    return (up - down).mean().item() / (2 * change)
