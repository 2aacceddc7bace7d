"""Under float16 autocast the loss grows with every update until activations overflow and the
loss scale falls. It diverges in float32 as well."""

import torch
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "",
    "cause": "not_precision",
    "fix": "Lower the learning rate, because the overflow is only the last stage of a divergence.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05 if fixed else 3.0)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    x, target = torch.randn(32, 16), torch.randn(32, 1)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.mse_loss(model(x), target)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 10


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not bool(losses[-1] < 100 * losses[0])
