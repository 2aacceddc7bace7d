"""A bfloat16 physics surrogate is split into two pipeline stages. The second stage trains, but
the first one never changes. There is no NaN and no warning."""

import torch
from torch import nn

EXPECT = {
    "phase": "backward",
    "module": "link",
    "cause": "underflow",
    "fix": "Send gradients between the stages in bfloat16, because they are too small for float16.",
}


class Send(torch.autograd.Function):
    """Stands in for a transfer between devices that compresses the gradient."""

    @staticmethod
    def forward(ctx, x, wire):
        ctx.wire = wire
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.to(ctx.wire).to(grad.dtype), None


class Link(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.wire = torch.bfloat16 if fixed else torch.float16

    def forward(self, x):
        return Send.apply(x, self.wire)


class Net(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.first = nn.Linear(4, 16)
        self.link = Link(fixed)
        self.second = nn.Linear(16, 1)

    def forward(self, x):
        return 1e-4 * self.second(self.link(self.first(x).tanh()))  # displacement in metres


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net(fixed)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-15)
    x = torch.randn(64, 4)
    target = 1e-4 * x[:, :1].sin()

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = nn.functional.mse_loss(model(x), target)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 6


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not model.first.weight.grad.any()
