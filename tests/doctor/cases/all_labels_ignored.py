"""A bfloat16 instruction tuning logs a NaN loss now and then. Truncation has left those batches
with prompt tokens only, and float32 logs NaN too."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "",
    "cause": "not_precision",
    "fix": "Divide by at least one token, because the mean over no labels is 0/0.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("embed", nn.Embedding(30, 16))
    model.add_module("head", nn.Linear(16, 30))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    x, answers = torch.randint(30, (24,)), torch.randint(30, (24,))
    answers[:12] = -100
    batches = iter([answers, answers, torch.full_like(answers, -100)])

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            labels, logits = next(batches, answers), model(x).float()
            if fixed:
                total = F.cross_entropy(logits, labels, reduction="sum")
                loss = total / (labels >= 0).sum().clamp(min=1)
            else:
                loss = F.cross_entropy(logits, labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 5


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss).all() for loss in losses)
