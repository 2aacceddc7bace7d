"""Imagic's first stage optimises a float32 text embedding so that a frozen UNet rebuilds a photo.

The UNet was loaded in float16 to save memory and nothing runs under autocast, so the first
cross-attention crashes on the types. Cure: cast the embedding on its way into the UNet.

After https://github.com/huggingface/diffusers/issues/1875
"""

import sys

import torch
import torch.nn.functional as F
from diffusers import DDIMScheduler, UNet2DConditionModel

EXPECT = {"cause": "dtype_error", "where": ["attn2"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
unet = UNet2DConditionModel(
    sample_size=8,
    block_out_channels=(8, 16),
    layers_per_block=1,
    norm_num_groups=4,
    down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    cross_attention_dim=16,
    attention_head_dim=2,
)
unet.requires_grad_(False).to("cuda", torch.float16)  # culprit
schedule = DDIMScheduler()
latents = torch.randn(2, 4, 8, 8, device="cuda")
noise = torch.randn_like(latents)
t = torch.tensor([300, 700], device="cuda")
noisy = schedule.add_noise(latents, noise, t).half()
embedding = torch.randn(1, 6, 16, device="cuda", requires_grad=True)
optimizer = torch.optim.Adam([embedding], lr=0.1)
scaler = torch.amp.GradScaler("cuda", init_scale=4096)
losses = []
for _step in range(10):
    prompt = embedding.half() if fixed else embedding  # culprit
    predicted = unet(noisy, t, prompt.expand(2, -1, -1)).sample  # culprit
    loss = F.mse_loss(predicted.float(), noise)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    losses.append(loss.item())
print(f"SYMPTOM no crash, loss {losses[0]:.4f} -> {losses[-1]:.4f}")
