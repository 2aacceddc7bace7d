"""A bfloat16 driving policy trains for five steps. After a step whose loss was normal, its
first layer holds NaN weights, and the optimizer gets the blame."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "",
    "cause": "bad_input",
    "fix": "Clamp the lidar's inf for no echo, which tanh hides until the backward pass.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    clean, labels = 2 * torch.rand(32, 16), torch.randint(4, (32,))
    open_road = clean.clone()
    open_road[3, 7] = 2.0 if fixed else float("inf")
    batches = iter([clean] * 5 + [open_road])

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = nn.functional.cross_entropy(model(next(batches, clean)), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 9


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
