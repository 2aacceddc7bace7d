"""One channel of a float16 model carries values near 30000, whose squares would overflow. The
norm works in float32, so the output matches the float32 model."""

import torch
from torch import nn

EXPECT = {
    "phase": "none",
    "module": "",
    "cause": "healthy",
    "fix": "Nothing to fix, though bfloat16 leaves more headroom.",
}


class RMSNorm(nn.Module):
    def forward(self, x):
        h = x.float()
        return (h * (h.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one inference step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("embed", nn.Embedding(30, 16))
    model.add_module("norm", RMSNorm())
    model.add_module("head", nn.Linear(16, 30))
    with torch.no_grad():  # the first token acts as an attention sink
        model.embed.weight[0] *= 100
        model.embed.weight[0, 5] = 3e4
        tokens = torch.arange(12)
        reference = model(tokens)
    model.to(torch.bfloat16 if fixed else torch.float16).eval()

    def step():
        with torch.no_grad():
            return (model(tokens).float() - reference).abs().max()

    return model, None, step


STEPS = 2


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not bool(losses[-1] < 0.05)
