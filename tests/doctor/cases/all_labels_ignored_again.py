"""The bfloat16 loss is NaN on a batch whose answers were all truncated away."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "",
    "cause": "not_precision",
    "fix": "Divide by at least one, because a mean over no labels is NaN in float32 too.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    x, y = torch.randn(16, 8), torch.randint(4, (16,))
    batches = iter([y, torch.full_like(y, -100)])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            labels = next(batches, y)
            count = (labels != -100).sum()
            total = F.cross_entropy(model(x), labels, reduction="sum")
            loss = total / (count.clamp(min=1) if fixed else count)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
