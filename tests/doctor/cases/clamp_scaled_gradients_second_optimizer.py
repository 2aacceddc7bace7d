"""Of two optimizers only the first trains once gradients are clipped by value."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "",
    "cause": "scaler_misuse",
    "fix": "Call unscale_ for both optimizers before clipping.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.ModuleDict({"actor": nn.Linear(8, 4), "critic": nn.Linear(8, 1)})
    x, y = torch.randn(16, 8), torch.randint(4, (16,))
    second = torch.optim.SGD(model.critic.parameters(), lr=0.1)
    optimizer = torch.optim.SGD(model.actor.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=4096.0)

    def step():
        optimizer.zero_grad()
        second.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            policy = F.cross_entropy(model.actor(x), y)
            loss = F.mse_loss(model.critic(x), x[:, :1])
        scaler.scale(policy + loss).backward()
        scaler.unscale_(optimizer)
        if fixed:
            scaler.unscale_(second)
        nn.utils.clip_grad_value_(model.parameters(), 1.0)
        scaler.step(second)
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not bool(losses[-1] < 0.98 * losses[0])
