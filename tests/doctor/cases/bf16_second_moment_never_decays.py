"""A memory-saving optimizer keeps its second moment in bfloat16. After a gradient spike the
moment never comes down again, so the steps stay too small."""

from collections import OrderedDict

import torch
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "probe.weight",
    "cause": "lost_update",
    "fix": (
        "Keep the second moment in float32, because a change of one part in a thousand is "
        "lost in bfloat16."
    ),
}


class LeanRMS(torch.optim.Optimizer):
    def __init__(self, params, lr, dtype):
        super().__init__(params, {"lr": lr})
        for p in self.param_groups[0]["params"]:  # stands in for the state after a spike
            self.state[p]["second"] = torch.full_like(p, 3.0, dtype=dtype)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                second = self.state[p]["second"]
                second.add_(p.grad.square() - second, alpha=1e-3)
                p.addcdiv_(p.grad, second.float().sqrt() + 1e-8, value=-group["lr"])


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    layers = OrderedDict(
        probe=nn.Linear(16, 4, bias=False),
    )
    model = nn.Sequential(layers)
    optimizer = LeanRMS(model.parameters(), 0.3, torch.float32 if fixed else torch.bfloat16)
    x, labels = torch.randn(32, 16), torch.randint(4, (32,))
    model.moment = optimizer.state[model.probe.weight]["second"]  # read by sick() only

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = nn.functional.multi_margin_loss(model(x).float(), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 8


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool((model.moment == 3).all())
