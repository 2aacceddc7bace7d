"""Under float16 autocast, any batch with an empty document has a NaN loss."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "pool",
    "cause": "overflow",
    "fix": "Use a mask value that the type can hold, because -1e9 is -inf in float16.",
}


class Pool(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.score = nn.Linear(8, 1, bias=False)

    def forward(self, x):
        scores = self.score(x)
        low = -1e4 if self.fixed else -1e9
        mask = ((x == 0).all(-1, keepdim=True).float() * low).to(scores.dtype)
        return ((scores + mask).softmax(1) * x).sum(1)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("embed", nn.Embedding(20, 8, padding_idx=0))
    model.add_module("pool", Pool(fixed))
    model.add_module("head", nn.Linear(8, 4))
    x, y = torch.randint(1, 20, (8, 6)), torch.randint(4, (8,))
    x[3] = 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.cross_entropy(model(x).float(), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
