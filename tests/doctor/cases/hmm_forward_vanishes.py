"""A hidden Markov scorer in float16 gives a likelihood of exactly zero to every sequence of a
dozen symbols."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "hmm",
    "cause": "underflow",
    "fix": (
        "Run the recursion in float32 or in log space, because the product of probabilities "
        "falls below 6e-8."
    ),
}


class HMM(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.move = nn.Parameter(torch.randn(4, 4))
        self.emit = nn.Parameter(torch.randn(10, 4))

    def forward(self, x):
        dtype = torch.float32 if self.fixed else self.emit.dtype
        move, emit = self.move.to(dtype).softmax(-1), self.emit.to(dtype).softmax(0)
        alpha = emit[x[:, 0]] / 4
        for symbol in x.T[1:]:
            alpha = (alpha @ move) * emit[symbol]
        return alpha.sum(-1)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one inference step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("hmm", HMM(fixed))
    model.half().eval()
    symbols = torch.randint(10, (8, 12))

    def step():
        with torch.no_grad():
            return model(symbols).float().mean()

    return model, None, step


STEPS = 2


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(losses[-1] == 0)
