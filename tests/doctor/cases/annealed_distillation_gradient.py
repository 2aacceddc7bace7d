"""Under float16 autocast a feature distillation head trains at first. Once its loss weight has
been annealed it gets no gradient at all, though in float32 Adam keeps training it."""

import torch
from torch import nn

EXPECT = {
    "phase": "backward",
    "module": "hint",
    "cause": "underflow",
    "fix": "Use a GradScaler, because the annealed gradient rounds to zero in float16.",
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(16, 16)
        self.head = nn.Linear(16, 4)
        self.hint = nn.Linear(16, 128)

    def forward(self, x):
        h = self.trunk(x).tanh()
        return self.head(h), self.hint(h.detach())


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-12)
    scaler = torch.amp.GradScaler("cpu", enabled=fixed)
    x, labels = torch.randn(32, 16), torch.randint(4, (32,))
    features = torch.rand(32, 128)
    weights = iter([1.0, 1.0, 1.0, 0.5, 0.5])

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            logits, hint = model(x)
            loss = nn.functional.cross_entropy(logits, labels)
            loss = loss + next(weights, 2e-5) * nn.functional.mse_loss(hint, features)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 10


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not model.hint.weight.grad.any()
