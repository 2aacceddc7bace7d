"""A student distilled at a high temperature under float16 autocast does not learn at all. The
loss is finite and there is no loss scaling."""

import torch
from torch import nn

EXPECT = {
    "phase": "backward",
    "module": "head",
    "cause": "underflow",
    "fix": (
        "Multiply the loss by the squared temperature and use a GradScaler, because the logit "
        "gradients are zero in float16."
    ),
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("body", nn.Linear(16, 16))
    model.add_module("act", nn.Tanh())
    model.add_module("head", nn.Linear(16, 200))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, eps=1e-12)
    scaler = torch.amp.GradScaler("cpu", enabled=fixed)
    x = torch.randn(128, 16)
    teacher = (torch.randn(128, 200) / 20).softmax(-1)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            student = (model(x).float() / 20).log_softmax(-1)
            loss = (teacher * (teacher.log() - student)).mean()
            if fixed:
                loss = loss * 20**2
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 3


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not model.head.weight.grad.any()
