"""The load-balancing bias of a mixture-of-experts router no longer adapts in bfloat16."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "router",
    "cause": "lost_update",
    "fix": "Keep the balancing bias in float32, because steps of 1e-3 are rounded away.",
}


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 3)
        self.register_buffer("balance", torch.full((3,), 2.0))

    def forward(self, x):
        scores = self.gate(x).float().sigmoid()
        chosen = F.one_hot((scores + self.balance.float()).argmax(-1), 3).float()
        load = chosen.sum(0)
        self.balance.add_(1e-3 * (load.mean() - load).sign())
        return scores * chosen


class Moe(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = Router(), nn.Linear(8, 12)

    def forward(self, x):
        return (self.router(x)[..., None] * self.experts(x).view(-1, 3, 4)).sum(1)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Moe()
    if not fixed:
        model.router.balance = model.router.balance.bfloat16()
    x, y = torch.randn(16, 8), torch.randint(4, (16,))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = F.cross_entropy(model(x).float(), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool((model.router.balance == 2).all())
