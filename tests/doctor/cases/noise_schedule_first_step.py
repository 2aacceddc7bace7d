"""Converting a noise prediction is infinite at the first timestep in bfloat16."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "schedule",
    "cause": "lost_resolution",
    "fix": "Keep the schedule in float32, because 0.9999 and 1 are the same bfloat16 number.",
}


class Schedule(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.register_buffer("kept", (1 - torch.linspace(1e-4, 0.02, 100)).cumprod(0))

    def forward(self, x, t):
        kept = self.kept if self.fixed else self.kept.to(x.dtype)
        return x.float() / (1 - kept[t, None]).sqrt()


class Denoiser(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.net, self.schedule = nn.Linear(8, 8), Schedule(fixed)

    def forward(self, x, t):
        return self.schedule(self.net(x), t)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Denoiser(fixed)
    x, t = torch.randn(16, 8), torch.arange(16)
    y = torch.randn(16, 8)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = F.l1_loss(model(x, t), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
