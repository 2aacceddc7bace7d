"""A small diffusion transformer is trained by flow matching with all its weights in bfloat16.

Most steps are too small to change a bfloat16 weight by themselves, but optimi's Kahan summation
carries what was rounded away into later steps. It trains as in float32. Nothing needs a cure.

After https://github.com/kohya-ss/sd-scripts/pull/2159
"""

import torch
import torch.nn.functional as F
from diffusers import DiTTransformer2DModel
from optimi import AdamW

EXPECT = {"cause": "healthy", "where": []}

torch.manual_seed(0)
DTYPE = torch.bfloat16
model = DiTTransformer2DModel(
    num_attention_heads=2, attention_head_dim=16, in_channels=4, num_layers=2, sample_size=8,
    num_embeds_ada_norm=4,
).to("cuda", DTYPE)  # fmt: skip
optimizer = AdamW(model.parameters(), lr=1e-4, weight_decay=0, kahan_sum=True, triton=False)
styles = torch.randn(4, 4, 1, 1)
losses = []
for _ in range(60):
    labels = torch.randint(4, (16,))
    latents = (styles[labels] + 0.2 * torch.randn(16, 4, 8, 8)).cuda()
    noise = torch.randn_like(latents)
    t = torch.rand(16).cuda()
    noisy = torch.lerp(latents, noise, t[:, None, None, None])
    velocity = model(noisy.to(DTYPE), timestep=1000 * t, class_labels=labels.cuda()).sample
    loss = F.mse_loss(velocity.float(), noise - latents)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"SYMPTOM none: loss {sum(losses[:10]) / 10:.4f} -> {sum(losses[-10:]) / 10:.4f}")
