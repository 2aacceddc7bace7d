"""A float16 decoder holds a buffer full of -inf, and nearly half its attention scores are -inf
at every step. It trains well and must not be flagged."""

from collections import OrderedDict

import torch
from torch import nn

EXPECT = {
    "phase": "none",
    "module": "",
    "cause": "healthy",
    "fix": "Nothing to fix, though a finite mask value would look less alarming.",
}


class CausalAttention(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.qkv = nn.Linear(8, 24, bias=False)
        self.softmax = nn.Softmax(-1)
        blocked = -1e4 if fixed else float("-inf")
        self.register_buffer("mask", torch.full((6, 6), blocked).triu(1))

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        return x + self.softmax(q @ k.mT / 8**0.5 + self.mask.to(q.dtype)) @ v


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    layers = OrderedDict(
        embed=nn.Embedding(12, 8),
        attn=CausalAttention(fixed),
        head=nn.Linear(8, 12),
    )
    model = nn.Sequential(layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    tokens = torch.randint(12, (4, 7))

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 8


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    finite = all(torch.isfinite(t).all() for t in [*losses, *model.parameters()])
    return not (finite and bool(losses[-1] < 0.95 * losses[0]))
