"""One autocast block around the whole optimisation loop keeps serving the first 16-bit copies of
the weights.

The fp32 weights are updated but the forward pass uses cached casts, so the loss is flat. Cure:
autocast each forward pass only.
"""

import contextlib
import sys

import torch
from accelerate import Accelerator
from torch import nn

EXPECT = {"cause": "stale_cache", "where": ["mse_loss", "weight"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
accelerator = Accelerator(mixed_precision="bf16")
policy = nn.Sequential(nn.Linear(16, 64), nn.SiLU(), nn.Linear(64, 16))
policy, optimizer = accelerator.prepare(policy, torch.optim.AdamW(policy.parameters(), lr=1e-2))
states = torch.randn(128, 16).cuda()
velocity = states.roll(1, 1) - states
losses = []

# Accelerate already wraps each forward pass, so the outer block is all that the cure removes.
outer = contextlib.nullcontext() if fixed else accelerator.autocast()
with outer:  # culprit
    for _ in range(30):
        loss = nn.functional.mse_loss(policy(states), velocity)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
print("SYMPTOM last loss / first loss:", round(losses[-1] / losses[0], 4))
