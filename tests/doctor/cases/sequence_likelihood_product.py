"""The likelihood loss of a tagger is infinite for sequences of twenty tokens."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "",
    "cause": "underflow",
    "fix": "Add log-probabilities, because their product is zero in float16.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    model.half()
    x, y = torch.randn(4, 20, 8).half(), torch.randint(4, (4, 20, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)

    def step():
        optimizer.zero_grad()
        p = model(x).softmax(-1).gather(-1, y).squeeze(-1)
        loss = -(p.float().log().sum(1) if fixed else p.prod(1).log()).mean() / 20
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
