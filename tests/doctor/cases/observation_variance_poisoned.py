"""After one large observation a float16 policy ignores one of its sensors for the rest of the
run. All its actions are finite."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "obs_norm",
    "cause": "poisoned_state",
    "fix": "Keep the running variance in float32, because once infinite it never decays.",
}


class RunningScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("var", torch.ones(6))

    def forward(self, x):
        obs = x.to(self.var.dtype)
        self.var.mul_(0.9).add_((obs * obs).mean(0), alpha=0.1)
        return (obs / (self.var + 1e-3).sqrt()).to(x.dtype)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one inference step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("obs_norm", RunningScale())
    model.add_module("actor", nn.Linear(6, 2))
    model.add_module("squash", nn.Tanh())
    model.half()
    if fixed:
        model.obs_norm.float()
    calm = (2 * torch.randn(8, 6)).half()
    collision = calm.clone()
    collision[3, 1] = 400
    batches = iter([calm, collision])

    def step():
        with torch.no_grad():
            return model(next(batches, calm)).float().abs().mean()

    return model, None, step


STEPS = 6


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(torch.isfinite(losses[-1]) and not torch.isfinite(model.obs_norm.var).all())
