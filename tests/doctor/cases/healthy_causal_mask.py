"""Attention scores are full of -inf under float16 autocast. They are the causal mask, and
training is fine."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "none",
    "module": "",
    "cause": "healthy",
    "fix": "Nothing to fix.",
}


class Causal(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        future = torch.ones(6, 6, dtype=torch.bool).triu(1)
        return (q @ k.mT / 8**0.5).masked_fill(future, float("-inf")).softmax(-1) @ v


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("attn", Causal())
    model.add_module("head", nn.Linear(8, 4))
    x, y = torch.randn(4, 6, 8), torch.randn(4, 6, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.mse_loss(model(x).float(), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 8


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    finite = all(torch.isfinite(t).all() for t in [*losses, *model.parameters()])
    return not (finite and bool(losses[-1] < 0.98 * losses[0]))
