"""A float16 filter on raw sensor counts with a summed loss has a finite first loss and finite
output gradients. After one update its weights are not finite."""

from collections import OrderedDict

import torch
from torch import nn

EXPECT = {
    "phase": "backward",
    "module": "filter",
    "cause": "overflow",
    "fix": (
        "Average the loss instead of summing it, because the weight gradient adds up every "
        "sample in float16."
    ),
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    layers = OrderedDict(
        filter=nn.Conv1d(1, 2, 5, bias=False),
    )
    model = nn.Sequential(layers)
    with torch.no_grad():
        model.filter.weight.fill_(0.01)
    model.half()
    counts = (200 + 55 * torch.rand(4, 1, 260)).half()
    target = torch.zeros(4, 2, 256)
    lr = 1e-5 if fixed else 1e-5 / target.numel()
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)

    def step():
        optimizer.zero_grad()
        reduction = "mean" if fixed else "sum"
        loss = nn.functional.l1_loss(model(counts).float(), target, reduction=reduction)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
