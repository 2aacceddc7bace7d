"""The learnable temperature of a contrastive model stays at its initial value."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "logit_scale",
    "cause": "lost_update",
    "fix": "Store logit_scale in float32, because bfloat16 moves in steps of 0.016 near 2.66.",
}


class Clip(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text = nn.Linear(8, 8), nn.Linear(8, 8)
        self.logit_scale = nn.Parameter(torch.tensor(2.65625))

    def forward(self, x):
        a, b = F.normalize(self.image(x[0])), F.normalize(self.text(x[1]))
        return self.logit_scale.exp() * (a @ b.T).float()


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Clip()
    if not fixed:
        model.logit_scale.data = model.logit_scale.data.bfloat16()
    x, y = torch.randn(2, 16, 8), torch.arange(16)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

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
    return model.logit_scale.item() == 2.65625
