"""PPO controls 9000 continuous actions at once, with the networks under bfloat16 autocast.

The log probability is a sum over all actions, so one update moves it by more than 88 and the
ratio's exp is infinite, in float32 as well. Gradient clipping turns that into NaN weights. Cure:
form and clip the ratio for each action by itself.

After https://github.com/hill-a/stable-baselines/issues/1143
"""

import sys

import torch
from torch import nn
from torch.distributions import Normal

EXPECT = {"cause": "not_precision", "where": ["exp"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
ACTIONS = 9000
actor = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, ACTIONS)).cuda()
log_std = nn.Parameter(torch.full((ACTIONS,), -1.5, device="cuda"))
parameters = [*actor.parameters(), log_std]
optimizer = torch.optim.Adam(parameters, lr=3e-4)


def policy(states):
    with torch.autocast("cuda", dtype=torch.bfloat16):
        mean = actor(states)
    return Normal(mean.float(), log_std.exp(), validate_args=False)


rewards = []
for _ in range(6):
    states = torch.randn(64, 16, device="cuda")
    with torch.no_grad():
        old = policy(states)
        actions = old.loc + old.scale * torch.randn_like(old.loc)
        old_log_prob = old.log_prob(actions)
        reward = actions.sum(1)  # The total flow through all valves.
        advantage = ((reward - reward.mean()) / (reward.std() + 1e-8))[:, None]
    rewards.append(reward.mean().item())
    for _ in range(4):
        change = policy(states).log_prob(actions) - old_log_prob
        if not fixed:
            change = change.sum(1, keepdim=True)  # culprit
        ratio = change.exp()  # culprit
        loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).sum(1).mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 0.5)
        optimizer.step()
print(f"SYMPTOM reward {rewards[0]:.1f} -> {rewards[-1]:.1f}, last loss {loss.item():.3f}")
