"""A pixel diffusion UNet is cast to float16 to save memory and fine-tuned with AdamW.

The gradients are finite, but their squares and the default eps of 1e-8 round to zero in the
optimizer's float16 state, so the first step divides by zero. Cure: keep the weights in float32 and
use autocast with a scaler.

After https://github.com/afiaka87/glide-finetune/pull/6
"""

import sys

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, UNet2DModel

EXPECT = {"cause": "underflow", "where": ["optim/adam", "addcdiv"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
dtype = torch.float32 if fixed else torch.float16
unet = UNet2DModel(
    sample_size=8,
    block_out_channels=(16, 16),
    layers_per_block=1,
    norm_num_groups=4,
    down_block_types=("DownBlock2D",) * 2,
    up_block_types=("UpBlock2D",) * 2,
)
unet.to("cuda", dtype)  # culprit
schedule = DDPMScheduler(beta_schedule="squaredcos_cap_v2")
optimizer = torch.optim.AdamW(unet.parameters(), lr=2e-3)  # culprit
scaler = torch.amp.GradScaler("cuda", enabled=fixed)
losses = []
for _ in range(8):
    images = F.interpolate(2 * torch.rand(4, 3, 2, 2) - 1, size=8).cuda()
    noise, t = torch.randn_like(images), torch.randint(1000, (4,)).cuda()
    noisy = schedule.add_noise(images, noise, t).to(dtype)
    with torch.autocast("cuda", dtype=torch.float16, enabled=fixed):
        loss = F.mse_loss(unet(noisy, t).sample.float(), noise)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)  # culprit
    scaler.update()
    losses.append(loss.item())
print(f"SYMPTOM loss {losses[0]:.3f}, {losses[1]:.3f} -> {losses[-1]:.3f}")
