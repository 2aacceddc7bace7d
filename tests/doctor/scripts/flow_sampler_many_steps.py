"""A small flow-matching model of latents is trained, then sampled in bfloat16 with diffusers' Euler
scheduler and 500 steps.

The scheduler hands each new sample back in the velocity's type. A step is mostly under half the
gap between bfloat16 numbers, so the samples stall far from the data. Cure: keep the sample and the
velocity in float32, and cast only the network's input.

After https://github.com/vllm-project/vllm-omni/pull/4341
"""

import sys

import torch
import torch.nn.functional as F
from diffusers import FlowMatchEulerDiscreteScheduler
from torch import nn

EXPECT = {"cause": "lost_update", "where": ["scheduling_flow_match_euler_discrete"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


class Velocity(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(9, 64), nn.SiLU(), nn.Linear(64, 8))

    def forward(self, x, sigma):
        return self.net(torch.cat([x, sigma.expand(len(x), 1)], 1).to(self.net[0].weight.dtype))


model = Velocity().to("cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
for _ in range(20):
    data = 2 + 0.5 * torch.randn(256, 8, device="cuda")
    noise, sigma = torch.randn_like(data), torch.rand(256, 1, device="cuda")
    loss = F.mse_loss(model((1 - sigma) * data + sigma * noise, sigma), noise - data)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@torch.no_grad()
def sample(latents):
    scheduler = FlowMatchEulerDiscreteScheduler()
    scheduler.set_timesteps(500, device="cuda")
    for t in scheduler.timesteps:
        velocity = model(latents, t / 1000).to(latents.dtype)
        latents = scheduler.step(velocity, t, latents).prev_sample  # culprit
    return latents.float()


noise = torch.randn(64, 8, device="cuda")
reference = sample(noise)
model.bfloat16()
samples = sample(noise if fixed else noise.bfloat16())  # culprit
print(
    f"SYMPTOM sample mean {samples.mean():.3f} (float32: {reference.mean():.3f}), "
    f"mean distance from the float32 samples {(samples - reference).abs().mean():.4f}"
)
