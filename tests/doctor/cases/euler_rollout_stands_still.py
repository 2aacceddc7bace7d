"""A learned simulator in float16 predicts sensible velocities, but with a small time step its
particles never move."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "integrator",
    "cause": "lost_update",
    "fix": (
        "Keep the positions in float32, because velocity times the time step is below their "
        "float16 spacing."
    ),
}


class Integrator(nn.Module):
    def __init__(self):
        super().__init__()
        self.field = nn.Linear(3, 3)
        self.register_buffer("position", 5 + 2 * torch.rand(16, 3))

    def forward(self, dt):
        velocity = self.field(self.position.to(self.field.weight.dtype)).tanh()
        self.position.add_(velocity, alpha=dt)
        return self.position


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one inference step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("integrator", Integrator())
    (model.integrator.field if fixed else model).half()
    model.start = model.integrator.position.clone()  # read by sick() only

    def step():
        with torch.no_grad():
            return model(1e-3).float().mean()

    return model, None, step


STEPS = 12


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return torch.equal(model.integrator.position, model.start)
