"""A bfloat16 denoiser trains without a NaN, but gives identical predictions for neighbouring
timesteps at the noisy end of the schedule."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "time.sinusoid",
    "cause": "lost_resolution",
    "fix": "Embed the timesteps in float32, because bfloat16 counts in fours above 512.",
}


class Sinusoid(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.register_buffer("rates", torch.logspace(0, -3, 8))

    def forward(self, t, dtype):
        angles = t.to(torch.float32 if self.fixed else dtype).unsqueeze(1) * self.rates
        return torch.cat([angles.sin(), angles.cos()], -1).to(dtype)


class TimeEmbedding(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.sinusoid = Sinusoid(fixed)
        self.proj = nn.Linear(16, 16)

    def forward(self, t, dtype):
        return self.proj(self.sinusoid(t, dtype))


class Net(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.stem = nn.Linear(8, 16)
        self.time = TimeEmbedding(fixed)
        self.head = nn.Linear(16, 8)

    def forward(self, x, t):
        h = self.stem(x)
        return self.head(nn.functional.silu(h + self.time(t, h.dtype)))


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net(fixed)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    clean, noise, t = torch.randn(256, 8), torch.randn(256, 8), torch.randperm(1000)[:256]
    angle = 1.57e-3 * t.unsqueeze(1)
    x = angle.cos() * clean + angle.sin() * noise

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = nn.functional.mse_loss(model(x, t), noise)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 5


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    with torch.no_grad(), torch.autocast("cpu", dtype=torch.bfloat16):
        out = model(torch.ones(100, 8), torch.arange(900, 1000))
    return len(out.float().unique(dim=0)) < 100
