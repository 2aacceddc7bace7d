"""After model.half() a retrieval model returns NaN similarities for queries made only of unknown
words."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "unit",
    "cause": "underflow",
    "fix": "Normalise in float32, because the default eps of 1e-12 is zero in float16.",
}


class UnitLength(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, x):
        return F.normalize(x.float() if self.fixed else x, dim=-1).to(x.dtype)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one inference step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("bag", nn.EmbeddingBag(40, 8, mode="sum", padding_idx=0))
    model.add_module("unit", UnitLength(fixed))
    model.add_module("index", nn.Linear(8, 10, bias=False))
    model.half().eval()
    words = torch.randint(1, 40, (6, 5))
    words[2] = 0

    def step():
        with torch.no_grad():
            return model(words).float().mean()

    return model, None, step


STEPS = 2


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss).all() for loss in losses)
