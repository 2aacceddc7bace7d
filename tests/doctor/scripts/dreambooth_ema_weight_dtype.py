"""A small UNet is fine-tuned under bf16 mixed precision, and its EMA copy is moved to the
run's weight type along with the other models that take no gradients.

Each EMA update is far below bfloat16's spacing, so the averaged weights hardly leave their start
while the trained ones move on. Cure: keep the EMA in float32.

After https://github.com/d8ahazard/sd_dreambooth_extension/pull/1415
"""

import sys

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel

EXPECT = {"cause": "lost_update", "where": ["training_utils.py"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
accelerator = Accelerator(mixed_precision="bf16")
unet = UNet2DModel(
    sample_size=8,
    block_out_channels=(8, 16),
    layers_per_block=1,
    norm_num_groups=4,
    down_block_types=("DownBlock2D",) * 2,
    up_block_types=("UpBlock2D",) * 2,
    add_attention=False,
)
schedule = DDPMScheduler()
ema = EMAModel(unet.parameters(), decay=0.995)
ema.optimization_step = 20000  # The run is resumed, so the decay's warm-up is over.
ema.to(accelerator.device, dtype=torch.float32 if fixed else torch.bfloat16)  # culprit
optimizer = torch.optim.AdamW(unet.parameters(), lr=2e-4)
unet, optimizer = accelerator.prepare(unet, optimizer)


def flat(tensors):
    return torch.cat([t.detach().float().flatten() for t in tensors])


start = flat(ema.shadow_params)
photos = F.interpolate(torch.randn(4, 3, 2, 2), size=8).tanh().to(accelerator.device)
for _step in range(24):
    noise = torch.randn_like(photos)
    t = torch.randint(1000, (4,), device=accelerator.device)
    loss = F.mse_loss(unet(schedule.add_noise(photos, noise, t), t).sample, noise)
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    ema.step(unet.parameters())  # culprit
moved = (flat(ema.shadow_params) - start).abs()
print(
    f"SYMPTOM {(moved == 0).float().mean():.1%} of the EMA's weights never moved, "
    f"mean movement {moved.mean():.2e}, last loss {loss.item():.3f}"
)
