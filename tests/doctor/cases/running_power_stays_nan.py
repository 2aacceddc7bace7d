"""A speech model under float16 autocast sees one loud batch. Every training loss is finite and
no step is skipped, but evaluation returns NaN from then on."""

from collections import OrderedDict

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "gain",
    "cause": "poisoned_state",
    "fix": (
        "Update the running power in float32, because one infinite float16 square stays in "
        "the average for good."
    ),
}


class AutoGain(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.register_buffer("power", torch.ones(4, 1))

    def forward(self, x):
        if not self.training:
            return x * self.power.rsqrt()
        with torch.no_grad():
            seen = x.float() if self.fixed else x
            self.power += 0.1 * (seen.square().mean((0, 2))[:, None] - self.power)
        return x * x.float().square().mean((0, 2))[:, None].rsqrt()


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    layers = OrderedDict(
        conv=nn.Conv1d(1, 4, 5),
        gain=AutoGain(fixed),
        flat=nn.Flatten(),
        head=nn.Linear(48, 3),
    )
    model = nn.Sequential(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, nesterov=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=16384.0)
    audio, labels = torch.randn(8, 1, 16), torch.randint(3, (8,))
    batches = iter([audio, audio, 300 * audio])

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.cross_entropy(model(next(batches, audio)), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 6


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(torch.isfinite(losses[-1]) and not torch.isfinite(model.gain.power).all())
