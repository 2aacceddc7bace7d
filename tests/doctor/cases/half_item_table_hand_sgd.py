"""A recommender keeps its item table in float16 and updates it with hand-written SGD. The
gradients look normal, yet almost no entry ever changes."""

import torch
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "items.weight",
    "cause": "lost_update",
    "fix": (
        "Keep the table in float32, because each step is below half the spacing of its "
        "float16 entries."
    ),
}


class HandSGD(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p.sub_(p.grad, alpha=group["lr"])


class Net(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.users = nn.Embedding(16, 8)
        self.items = nn.Embedding(16, 8)
        if not fixed:
            self.items.half()

    def forward(self, users, items):
        return (self.users(users) * self.items(items).float()).sum(-1)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net(fixed)
    optimizer = HandSGD(model.parameters(), lr=5e-4)
    users, items = torch.randint(16, (128,)), torch.arange(128) % 16
    clicks = torch.randint(2, (128,)).float()
    model.start = model.items.weight.detach().clone()  # read by sick() only

    def step():
        optimizer.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(model(users, items), clicks)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 6


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool((model.items.weight == model.start).float().mean() > 0.8)
