"""In self-distillation the student trains and the loss falls, but the bfloat16 momentum teacher
is still where it began."""

import torch
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "teacher.weight",
    "cause": "lost_update",
    "fix": "Keep the teacher in float32, because a step of 0.1% of the gap is lost in bfloat16.",
}


class Net(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.student = nn.Linear(16, 16, bias=False)
        self.predictor = nn.Linear(16, 16)
        self.teacher = nn.Linear(16, 16, bias=False).requires_grad_(False)
        self.teacher.load_state_dict(self.student.state_dict())
        self.teacher.to(torch.float32 if fixed else torch.bfloat16)

    def forward(self, a, b):
        return self.predictor(self.student(a)), self.teacher(b)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net(fixed)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01)
    x = torch.randn(32, 16)
    view = x + 0.1 * torch.randn_like(x)
    model.start = model.teacher.weight.clone()  # read by sick() only

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = nn.functional.mse_loss(*model(x, view))
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            teacher = model.teacher.weight
            teacher.add_(model.student.weight - teacher, alpha=1e-3)
        return loss.detach()

    return model, optimizer, step


STEPS = 10


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool((model.teacher.weight == model.start).float().mean() > 0.8)
