"""An actor-critic agent learns to walk along a corridor, with its network in float16 for speed.

RMSprop's mean of squared gradients and its default eps both round to zero, so the first step
divides by zero. The next rollout has NaN logits. Cure: keep float32 weights and use autocast.

After https://github.com/google-deepmind/optax/issues/1784
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"cause": "underflow", "where": ["rmsprop.py", "RMSprop"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
dtype = torch.float32 if fixed else torch.float16  # culprit
agent = nn.Sequential(nn.Linear(12, 48), nn.ReLU(), nn.Linear(48, 3))
agent.to("cuda", dtype)  # culprit
optimizer = torch.optim.RMSprop(agent.parameters(), lr=2e-3)  # culprit
scaler = torch.amp.GradScaler("cuda", init_scale=1024, enabled=fixed)


def evaluate(cells):
    with torch.autocast("cuda", dtype=torch.float16, enabled=fixed):
        out = agent(F.one_hot(cells, 12).to(dtype)).float()
    return out[:, :2].log_softmax(-1), out[:, 2]


rewards, losses = [], []
for _update in range(20):
    cells = torch.randint(1, 11, (256,), device="cuda")
    log_probs, value = evaluate(cells)
    action = (torch.rand(256, device="cuda") < log_probs[:, 1].exp()).long()
    reward = 2.0 * action - 1
    with torch.no_grad():
        target = reward + 0.5 * evaluate(cells + 2 * action - 1)[1]
    advantage = target - value
    chosen = log_probs.gather(1, action[:, None])[:, 0]
    loss = -(chosen * advantage.detach()).mean() + 0.5 * advantage.square().mean()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)  # culprit
    scaler.update()
    rewards.append(reward.mean().item())
    losses.append(loss.item())
print(f"SYMPTOM reward {rewards[0]:.2f} -> {rewards[-1]:.2f}, last loss {losses[-1]:.3f}")
