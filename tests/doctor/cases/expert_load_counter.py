"""After a bfloat16 cast the load statistics of a mixture-of-experts router stop rising, and its
experts look perfectly balanced."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "router",
    "cause": "lost_update",
    "fix": (
        "Keep the counts in an integer buffer, because a few tokens cannot change a large "
        "bfloat16 count."
    ),
}


class Router(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.gate = nn.Linear(16, 4)
        dtype = torch.int64 if fixed else torch.float32
        # stands in for the tokens routed earlier in the run
        self.register_buffer("load", torch.full((4,), 8192, dtype=dtype))

    def forward(self, x):
        logits = self.gate(x)
        self.load += F.one_hot(logits.argmax(-1), 4).sum(0)
        return logits.softmax(-1)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one inference step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("router", Router(fixed))
    model.bfloat16().eval()
    x = torch.randn(24, 16).bfloat16()

    def step():
        with torch.no_grad():
            return model(x).float().amax(-1).mean()

    return model, None, step


STEPS = 5


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool((model.router.load == 8192).all())
