"""Distilling at a high temperature under float16 autocast leaves the student exactly as it
started. The loss is computed in float32 and is finite."""

from collections import OrderedDict

import torch
from torch import nn

EXPECT = {
    "phase": "backward",
    "module": "student",
    "cause": "underflow",
    "fix": (
        "Add a GradScaler, because the averaged gradient of the softened logits is zero in float16."
    ),
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    layers = OrderedDict(
        student=nn.Linear(16, 100),
    )
    model = nn.Sequential(layers)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-2, eps=1e-12)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, enabled=fixed)
    x = torch.randn(256, 16)
    soft_targets = (x @ torch.randn(16, 100) / 160).softmax(-1)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            log_probs = (model(x).float() / 20).log_softmax(-1)
            loss = nn.functional.kl_div(log_probs, soft_targets, reduction="none").mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not model.student.weight.grad.any()
