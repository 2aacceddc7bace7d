"""An audio model gets a NaN loss on the one batch that holds digital silence."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "",
    "cause": "bad_input",
    "fix": "Clamp the power before the logarithm in preprocessing.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(8, 4, 3), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    power, y = 0.1 + torch.rand(3, 8, 8, 10), torch.randint(4, (8,))
    power[2, 1, :, 6:] = 0
    features = (power.clamp(min=1e-3) if fixed else power).log()
    batches = iter(features)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03)
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0)

    def step():
        optimizer.zero_grad()
        x = next(batches, features[0])
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.cross_entropy(model(x).float(), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
