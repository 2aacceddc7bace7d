"""A half-precision sentence encoder embeds short texts well and returns NaN for long
documents."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "pool",
    "cause": "overflow",
    "fix": "Sum the token states in float32 before dividing by the length.",
}


class MeanPool(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, x):
        total = (x.float() if self.fixed else x).sum(1)
        return (total / x.shape[1]).to(x.dtype)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one inference step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("embed", nn.Embedding(50, 8))
    model.add_module("pool", MeanPool(fixed))
    model.add_module("norm", nn.LayerNorm(8))
    with torch.no_grad():  # one outlier dimension, as pretrained encoders have
        model.embed.weight[:, 2] += 45
    model.half().eval()
    batches = [torch.randint(50, (2, length)) for length in (64, 512, 2048)]
    pending = iter(batches)

    def step():
        with torch.no_grad():
            return model(next(pending, batches[-1])).float().abs().mean()

    return model, None, step


STEPS = 3


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss).all() for loss in losses)
