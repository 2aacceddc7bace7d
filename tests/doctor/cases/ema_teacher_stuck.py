"""The student learns, but its bfloat16 moving-average teacher never changes."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "teacher.weight",
    "cause": "lost_update",
    "fix": "Keep the moving average in float32.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.ModuleDict({k: nn.Linear(8, 4, bias=False) for k in ("student", "teacher")})
    model.teacher.load_state_dict(model.student.state_dict())
    model.teacher.requires_grad_(False).to(torch.float32 if fixed else torch.bfloat16)
    model.start = model.teacher.weight.clone()  # read by sick() only
    x, y = torch.randn(16, 8), torch.randint(4, (16,))
    optimizer = torch.optim.SGD(model.student.parameters(), lr=0.1)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = F.cross_entropy(model.student(x), y)
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            average = model.teacher.weight
            average.add_(model.student.weight - average, alpha=1e-3)
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool((model.teacher.weight == model.start).float().mean() > 0.8)
