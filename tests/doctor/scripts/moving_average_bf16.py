"""The moving average of a UNet is moved to the weight type, bfloat16, to save memory.

A thousandth of the gap is far below one step of bfloat16, so the average stands still. Cure:
keep it in fp32.

After https://github.com/d8ahazard/sd_dreambooth_extension/pull/1415
"""

import sys

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel

EXPECT = {"cause": "lost_update", "where": ["training_utils.py", "shadow_params"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
accelerator = Accelerator(mixed_precision="bf16")
unet = UNet2DModel(
    in_channels=4,
    out_channels=4,
    block_out_channels=(16,),
    layers_per_block=1,
    norm_num_groups=4,
    add_attention=False,
    down_block_types=("DownBlock2D",),
    up_block_types=("UpBlock2D",),
)
ema = EMAModel(unet.parameters(), decay=0.999)
ema.optimization_step = 20000  # Resumed, so the warm-up of the decay is over.
ema.to("cuda", dtype=torch.float32 if fixed else torch.bfloat16)  # culprit
unet, optimizer = accelerator.prepare(unet, torch.optim.AdamW(unet.parameters(), lr=5e-4))
schedule, start = DDPMScheduler(), [p.clone() for p in ema.shadow_params]
for _ in range(15):
    latents, noise, t = torch.randn(4, 4, 8, 8), torch.randn(4, 4, 8, 8), torch.randint(1000, (4,))
    latents, noise, t = latents.cuda(), noise.cuda(), t.cuda()
    loss = F.mse_loss(unet(schedule.add_noise(latents, noise, t), t).sample.float(), noise)
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    ema.step(unet.parameters())
moved = torch.cat([(a != b).flatten() for a, b in zip(start, ema.shadow_params, strict=False)])
print(f"SYMPTOM share of averaged weights that moved: {moved.float().mean():.3f}")
