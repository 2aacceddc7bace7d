"""A mean teacher stored in bfloat16 to save memory never follows its float32 student. The
training loss falls as usual."""

import torch
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "teacher.weight",
    "cause": "lost_update",
    "fix": (
        "Store the moving average in float32, because a thousandth of the gap is too small to"
        " move a bfloat16 weight."
    ),
}


class Net(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.student = nn.Linear(16, 4, bias=False)
        self.teacher = nn.Linear(16, 4, bias=False).requires_grad_(False)
        self.teacher.load_state_dict(self.student.state_dict())
        if not fixed:
            self.teacher.bfloat16()

    def forward(self, x):
        return self.student(x), self.teacher(x)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net(fixed)
    optimizer = torch.optim.SGD(model.student.parameters(), lr=0.2)
    x, labels = torch.randn(32, 16), torch.randint(4, (32,))
    model.start = model.teacher.weight.clone()  # read by sick() only

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            logits, guide = model(x)
            loss = nn.functional.cross_entropy(logits, labels)
            loss = loss + 0.1 * nn.functional.mse_loss(logits, guide)
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            model.teacher.weight.add_(model.student.weight - model.teacher.weight, alpha=1e-3)
        return loss.detach()

    return model, optimizer, step


STEPS = 6


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool((model.teacher.weight == model.start).float().mean() > 0.8)
