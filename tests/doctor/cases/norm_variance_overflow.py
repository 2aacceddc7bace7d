"""After model.half() the network gives the same prediction for every input. The loss, the
weights and all module outputs are finite."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "norm",
    "cause": "overflow",
    "fix": "Compute the variance in float32, because squaring a value above 255 overflows float16.",
}


class HandNorm(nn.Module):
    def __init__(self, width, fixed):
        super().__init__()
        self.fixed = fixed
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x):
        h = x.float() if self.fixed else x
        h = h - h.mean(-1, keepdim=True)
        spread = h.pow(2).mean(-1, keepdim=True)
        return self.gain * (h * (spread + 1e-5).rsqrt()).to(x.dtype)


class Net(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.stem = nn.Linear(16, 32)
        self.norm = HandNorm(32, fixed)
        self.head = nn.Linear(32, 4)
        with torch.no_grad():  # stands in for the large activations of a late stage
            self.stem.weight.mul_(600)

    def forward(self, x):
        return self.head(self.norm(self.stem(x)))


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net(fixed).half()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x, labels = torch.randn(16, 16).half(), torch.randint(4, (16,))
    model.probe = x  # read by sick() only

    def step():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x).float(), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 3


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    with torch.no_grad():
        out = model(model.probe)
    return bool((out == out[0]).all())
