"""A confident float16 classifier gets an infinite loss and then NaN weights, in spite of the
1e-8 added before the logarithm."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "",
    "cause": "underflow",
    "fix": (
        "Use log_softmax on float32 logits, because both small probabilities and the 1e-8 guard"
        " are zero in float16."
    ),
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 10))
    with torch.no_grad():  # stands in for a model that has become confident
        model[2].weight.mul_(40)
    model.half()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    x, labels = torch.randn(16, 16).half(), torch.randint(10, (16,))

    def step():
        optimizer.zero_grad()
        logits = model(x)
        log_probs = logits.float().log_softmax(-1) if fixed else (logits.softmax(-1) + 1e-8).log()
        loss = nn.functional.nll_loss(log_probs, labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 3


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
