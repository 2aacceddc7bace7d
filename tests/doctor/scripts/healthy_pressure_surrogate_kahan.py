"""A surrogate for the pressure around a cylinder is trained wholly in bfloat16 with optimi.

Its steps are below the spacing of many weights and its targets are hundreds of pascals. Kahan
summation keeps the steps and the loss is taken in float32, so it fits as well as in float32.

After https://github.com/wandb/senpai/pull/955
"""

import optimi
import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"cause": "healthy", "where": []}

torch.manual_seed(0)
dtype = torch.bfloat16
model = nn.Sequential(
    nn.Linear(4, 96),
    nn.LayerNorm(96),
    nn.GELU(),
    nn.Linear(96, 96),
    nn.LayerNorm(96),
    nn.GELU(),
    nn.Linear(96, 1),
).to(dtype)
optimizer = optimi.AdamW(model.parameters(), lr=4e-4, weight_decay=0.0)
losses = []
for _ in range(150):
    angle, closeness, speed = (
        2 * torch.pi * torch.rand(128),
        torch.rand(128),
        10 + 15 * torch.rand(128),
    )
    pascals = 0.6 * speed**2 * (2 * closeness**2 * torch.cos(2 * angle) - closeness**4)
    inputs = torch.stack([angle.cos(), angle.sin(), 2 * closeness - 1, (speed - 17.5) / 7.5], -1)
    loss = F.mse_loss(150 * model(inputs.to(dtype))[:, 0].float(), pascals)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item() ** 0.5)
print(f"SYMPTOM none: RMS error {losses[0]:.1f} -> {sum(losses[-20:]) / 20:.1f} Pa")
