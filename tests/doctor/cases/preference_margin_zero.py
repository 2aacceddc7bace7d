"""A preference loss stays at exactly log 2 for long answers that differ in one token."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "",
    "cause": "lost_resolution",
    "fix": (
        "Sum token log-probabilities in float32, because both totals round to the same number."
    ),
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Embedding(4, 4)
    nn.init.normal_(model.weight, std=0.01)
    x, y = torch.randint(3, (2, 1000)), torch.randint(4, (2, 1000))
    x[1], y[1] = x[0], y[0]
    x[:, -1], y[0, -1], y[1, -1] = 3, 0, 1
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            logp = model(x).log_softmax(-1).gather(-1, y[..., None]).squeeze(-1)
            total = (logp if fixed else logp.bfloat16()).sum(1)
            loss = -F.logsigmoid((total[0] - total[1]).float())
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return all(loss == losses[0] for loss in losses)
