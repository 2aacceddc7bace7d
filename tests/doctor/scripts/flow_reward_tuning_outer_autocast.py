"""A flow-matching DiT is tuned on reward-weighted samples, with float32 master weights.

One autocast block wraps the whole optimisation phase, so every forward pass uses the bfloat16
copies made at the first step and the loss stays flat. Cure: one autocast block per forward pass.

After https://github.com/X-GenGroup/Flow-Factory/pull/186
"""

import sys
from contextlib import nullcontext

import torch
from diffusers import DiTTransformer2DModel

EXPECT = {"cause": "stale_cache", "where": []}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
model = DiTTransformer2DModel(
    num_attention_heads=2,
    attention_head_dim=16,
    in_channels=4,
    num_layers=1,
    sample_size=8,
    patch_size=2,
    num_embeds_ada_norm=4,
).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)


def mixed(on):
    return torch.autocast("cuda", dtype=torch.bfloat16) if on else nullcontext()  # culprit


def optimise(samples, prompts, weights):
    losses = []
    with mixed(not fixed):  # culprit
        for _step in range(24):
            noise, t = torch.randn_like(samples), torch.rand(16, device="cuda")
            noisy = torch.lerp(samples, noise, t[:, None, None, None])
            with mixed(fixed):
                velocity = model(noisy, timestep=1000 * t, class_labels=prompts).sample  # culprit
            loss = (weights * (velocity.float() - (noise - samples)).square().mean((1, 2, 3))).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return losses


samples = 1 + 0.3 * torch.randn(16, 4, 8, 8, device="cuda")
brightness = samples.mean((1, 2, 3))
losses = optimise(samples, torch.randint(4, (16,), device="cuda"), (20 * brightness).softmax(0))
print(f"SYMPTOM loss {sum(losses[:3]) / 3:.3f} -> {sum(losses[-3:]) / 3:.3f}")
