"""Float16 training goes well, with one ordinary skipped step after the loss scale has grown.
The channel scores collected for pruning are not finite at the end."""

import torch
from torch import nn

EXPECT = {
    "phase": "backward",
    "module": "saliency",
    "cause": "poisoned_state",
    "fix": "Leave non-finite gradients out of the scores, as the scaler does for the weights.",
}


class Saliency(nn.Module):
    """Adds up each channel's share of the gradient during the backward pass."""

    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.register_buffer("scores", torch.zeros(32))

    def collect(self, grad):
        size = grad.float().abs().mean(0)
        if not self.fixed or torch.isfinite(size).all():
            self.scores.add_(size / size.sum())

    def forward(self, x):
        out = x.clone()
        if out.requires_grad:
            out.register_hook(self.collect)
        return out


class Net(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.stem = nn.Linear(16, 32)
        self.saliency = Saliency(fixed)
        self.head = nn.Linear(32, 1)

    def forward(self, x):
        return self.head(self.saliency(self.stem(x).tanh()))


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net(fixed)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002)
    # The fast growth stands in for a long run.
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, growth_factor=64.0, growth_interval=5)
    scaler.set_backoff_factor(1 / 64)
    x, target = torch.randn(4, 16), 4 + torch.rand(4, 1)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.mse_loss(model(x), target)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 9


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(torch.isfinite(losses[-1]) and not torch.isfinite(model.saliency.scores).all())
