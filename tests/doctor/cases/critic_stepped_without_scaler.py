"""With two optimizers and one GradScaler the actor trains, while the loss of the critic explodes
at once."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "",
    "cause": "scaler_misuse",
    "fix": (
        "Step both optimizers through the scaler, or the critic gets gradients that are still "
        "scaled."
    ),
}


class ActorCritic(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = nn.Linear(16, 4), nn.Linear(16, 1)

    def forward(self, x):
        return self.actor(x), self.critic(x)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = ActorCritic()
    optimizer = torch.optim.SGD(model.actor.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=128.0)
    critic_optimizer = torch.optim.SGD(model.critic.parameters(), lr=0.1)
    x, labels = torch.randn(32, 16), torch.randint(4, (32,))
    returns = torch.randn(32, 1)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            logits, value = model(x)
            loss = F.cross_entropy(logits, labels) + F.smooth_l1_loss(value, returns)
        critic_optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        if fixed:
            scaler.step(critic_optimizer)
        else:
            critic_optimizer.step()
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(losses[-1] > 2 * losses[0])
