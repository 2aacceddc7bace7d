"""Under float16 autocast an audio front end that averages over long clips gets a gradient of
exactly zero, while the layer after it trains. Short clips are fine."""

from collections import OrderedDict

import torch
from torch import nn

EXPECT = {
    "phase": "backward",
    "module": "frontend",
    "cause": "underflow",
    "fix": (
        "Add a GradScaler, because the average shares each gradient among 8192 frames and the"
        " shares are zero in float16."
    ),
}


class FrontEnd(nn.Module):
    def __init__(self):
        super().__init__()
        self.taps = nn.Parameter(torch.randn(4, 1, 3))

    def forward(self, audio):
        return nn.functional.conv1d(audio, self.taps, padding=1).abs().mean(-1)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    layers = OrderedDict(
        frontend=FrontEnd(),
        head=nn.Linear(4, 2),
    )
    model = nn.Sequential(layers)
    with torch.no_grad():  # a small initialisation for the last layer
        model.head.weight.uniform_(-1e-3, 1e-3)
    optimizer = torch.optim.NAdam(model.parameters(), lr=1e-4)
    scaler = torch.amp.GradScaler("cpu", enabled=fixed)
    audio, labels = torch.randn(16, 1, 8192), torch.randint(2, (16,))

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.cross_entropy(model(audio), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 3


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not model.frontend.taps.grad.any()
