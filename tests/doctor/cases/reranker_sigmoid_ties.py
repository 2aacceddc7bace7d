"""A bfloat16 reranker scores all good candidates exactly 1.0, so their order is arbitrary,
although their logits differ."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "prob",
    "cause": "lost_resolution",
    "fix": "Apply the sigmoid in float32 or rank by the logits.",
}


class Probability(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, x):
        return (x.float() if self.fixed else x).sigmoid()


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one inference step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("score", nn.Linear(16, 1))
    model.add_module("prob", Probability(fixed))
    nn.init.constant_(model.score.bias, 10.0)  # all candidates are relevant
    model.bfloat16().eval()
    model.probe = (2 * torch.randn(8, 16)).bfloat16()

    def step():
        with torch.no_grad():
            return model(model.probe).float().mean()

    return model, None, step


STEPS = 2


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    with torch.no_grad():
        return len(model(model.probe).float().unique()) == 1
