"""The loss recovers after a skipped step, but one stored prototype for retrieval stays
infinite."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "bank",
    "cause": "poisoned_state",
    "fix": "Update the buffer from finite values only, and clip the outlier that overflowed.",
}


class Bank(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.register_buffer("slots", torch.zeros(16, 8))

    def forward(self, x):
        seen = x.detach().float()
        if self.training and (not self.fixed or seen.isfinite().all()):
            self.slots.mul_(0.9).add_(seen, alpha=0.1)
        return x


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("stem", nn.Linear(8, 8))
    model.add_module("bank", Bank(fixed))
    model.add_module("head", nn.Linear(8, 4))
    x, y = torch.randn(16, 8), torch.randint(4, (16,))
    spike = x.clone()
    spike[0] = 6e4 * model.stem.weight.detach()[0].sign()  # its projection overflows
    if fixed:
        spike = spike.clamp(-3, 3)
    batches = iter([x, spike])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.cross_entropy(model(next(batches, x)).float(), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 5


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(losses[-1].isfinite() and not model.bank.slots.isfinite().all())
