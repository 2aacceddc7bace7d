"""Float16 training survives one overflowing batch, but the quantisation scale exported at the
end is infinite."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "observer",
    "cause": "poisoned_state",
    "fix": (
        "Clip outliers in the data and leave non-finite activations out of the observed range."
    ),
}


class RangeObserver(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.register_buffer("peak", torch.zeros(()))

    def forward(self, x):
        size = x.detach().float().abs()
        if self.fixed:
            size = size[size.isfinite()]
        self.peak.copy_(torch.maximum(self.peak, size.max()))
        return x


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("stem", nn.Linear(16, 16))
    model.add_module("observer", RangeObserver(fixed))
    model.add_module("head", nn.Linear(16, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    x, labels = torch.randn(32, 16), torch.randint(4, (32,))
    outlier = x.clone()
    outlier[0] = 6e4 * model.stem.weight.detach()[0].sign()  # its projection exceeds float16
    if fixed:
        outlier = outlier.clamp(-5, 5)
    batches = iter([x, x, outlier])

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.cross_entropy(model(next(batches, x)).float(), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 6


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(torch.isfinite(losses[-1]) and not torch.isfinite(model.observer.peak))
