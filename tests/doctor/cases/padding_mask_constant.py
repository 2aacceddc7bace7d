"""In float16 the loss is NaN whenever a batch holds a sequence that is all padding. The same
batch works in float32."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "pool",
    "cause": "overflow",
    "fix": (
        "Mask with the smallest finite value of the type, because -1e9 becomes -inf in float16."
    ),
}


class AttentionPool(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.score = nn.Linear(8, 1, bias=False)

    def forward(self, x):
        padded = (x == 0).all(-1, keepdim=True)
        scores = self.score(x)
        if self.fixed:
            scores = scores.masked_fill(padded, torch.finfo(scores.dtype).min)
        else:
            scores = scores + (padded.float() * -1e9).to(scores.dtype)
        return (scores.softmax(1) * x).sum(1)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("embed", nn.Embedding(20, 8, padding_idx=0))
    model.add_module("pool", AttentionPool(fixed))
    model.add_module("head", nn.Linear(8, 3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    x, labels = torch.randint(1, 20, (6, 10)), torch.randint(3, (6,))
    x[1, 6:] = 0
    x[4] = 0  # an empty document

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.cross_entropy(model(x).float(), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 3


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss).all() for loss in losses)
