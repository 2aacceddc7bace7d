"""At the first bfloat16 step one LoRA matrix has a gradient of exactly zero, and the bfloat16
base weights never change. Both are by design."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "none",
    "module": "",
    "cause": "healthy",
    "fix": "Nothing to fix, because the up matrix starts at zero and the base is frozen.",
}


class LoRA(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.base = nn.Linear(16, 4).bfloat16().requires_grad_(False)
        self.down = nn.Linear(16, 4, bias=False)
        self.up = nn.Linear(4, 4, bias=False)
        nn.init.normal_(self.up.weight, std=0.01 if fixed else 0.0)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("lora", LoRA(fixed))
    trainable = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=3e-2)
    x, labels = torch.randn(32, 16), torch.randint(4, (32,))

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = F.cross_entropy(model(x).float(), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 8


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    finite = all(torch.isfinite(t).all() for t in [*losses, *model.parameters()])
    return not (finite and bool(losses[-1] < 0.95 * losses[0]))
