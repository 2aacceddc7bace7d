"""The student learns, but its moving-average teacher, stored in bfloat16 to save memory, never
changes."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "teacher.weight",
    "cause": "lost_update",
    "fix": (
        "Store the moving average in float32, because a thousandth of the gap cannot move a "
        "bfloat16 weight."
    ),
}


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = nn.Linear(16, 4, bias=False)
        self.teacher = nn.Linear(16, 4, bias=False).requires_grad_(False)
        self.teacher.load_state_dict(self.student.state_dict())

    def forward(self, x):
        return self.student(x)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Pair()
    if not fixed:
        model.teacher.bfloat16()
    model.start = model.teacher.weight.clone()  # read by sick() only
    optimizer = torch.optim.SGD(model.student.parameters(), lr=0.1)
    x, labels = torch.randn(32, 16), torch.randint(4, (32,))

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = F.cross_entropy(model(x).float(), labels)
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            average = model.teacher.weight
            average.add_(model.student.weight - average, alpha=1e-3)
        return loss.detach()

    return model, optimizer, step


STEPS = 6


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool((model.teacher.weight == model.start).float().mean() > 0.7)
