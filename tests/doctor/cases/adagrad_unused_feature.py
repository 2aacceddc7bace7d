"""A float16 click model gets NaN weights for a feature that is absent from the batch."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "weight",
    "cause": "underflow",
    "fix": "Keep float32 weights, because Adagrad's eps of 1e-10 is zero in float16.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Linear(8, 1, bias=False)
    dtype = torch.float32 if fixed else torch.float16
    model.to(dtype)
    x, y = (torch.rand(16, 8) > 0.5).to(dtype), torch.ones(16, 1)
    x[:, 5] = 0
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)

    def step():
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(model(x).float(), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
