"""An actor-critic learns which power line to relieve, in bf16 with Lightning Fabric.

The NumPy simulator reports each line's current as power over voltage. A line that has tripped has
neither, so its observation is NaN; so are the policy's logits, and the action distribution raises.
Cure: report 0 for lines that are out of service.

After https://github.com/Grid2op/grid2op/issues/389
"""

import sys

import numpy as np
import torch
from lightning.fabric import Fabric
from torch import nn

EXPECT = {"cause": "bad_input", "where": ["trunk.0"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
rng = np.random.default_rng(0)


class Grids:
    def observe(self):
        in_service = rng.random((128, 6)) > 2e-4
        self.power = rng.uniform(0.1, 1.0, (128, 6)) * in_service
        voltage = rng.normal(1.0, 0.02, (128, 6)) * in_service
        current = self.power / voltage  # culprit
        if fixed:
            current = np.where(in_service, current, 0.0)
        return np.concatenate([current, voltage], axis=1)

    def reward(self, line):
        return self.power[np.arange(128), line] - self.power.mean(1)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(12, 64), nn.Tanh())
        self.actor = nn.Linear(64, 6)
        self.critic = nn.Linear(64, 1)

    def forward(self, observation):
        hidden = self.trunk(observation)  # culprit
        return self.actor(hidden), self.critic(hidden)[:, 0]


fabric = Fabric(accelerator="cuda", devices=1, precision="bf16-mixed")
agent = Agent()
agent, optimizer = fabric.setup(agent, torch.optim.Adam(agent.parameters(), lr=0.01))
grids, rewards = Grids(), []
for _ in range(60):
    observation = torch.as_tensor(
        grids.observe(), dtype=torch.float32, device=fabric.device
    )  # culprit
    logits, value = agent(observation)  # culprit
    policy = torch.distributions.Categorical(logits=logits)
    line = policy.sample()
    reward = torch.as_tensor(
        grids.reward(line.cpu().numpy()), dtype=torch.float32, device=fabric.device
    )
    loss = (
        -(policy.log_prob(line) * (reward - value.detach())).mean()
        + 0.5 * (reward - value).square().mean()
    )
    optimizer.zero_grad()
    fabric.backward(loss)
    optimizer.step()
    rewards.append(reward.mean().item())
print(f"SYMPTOM no crash, reward {np.mean(rewards[:5]):.3f} -> {np.mean(rewards[-5:]):.3f}")
