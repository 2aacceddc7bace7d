"""Validation during training decodes fp32 latents with a bfloat16 VAE, outside autocast.

RuntimeError about input and bias types at the first validation, after eight good steps. Cure:
cast the latents to the VAE's type.

After https://github.com/huggingface/diffusers/issues/9476
"""

import sys

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from diffusers import AutoencoderKL, UNet2DModel

EXPECT = {"cause": "dtype_error", "where": ["post_quant_conv"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
accelerator = Accelerator(mixed_precision="bf16")
vae = (
    AutoencoderKL(block_out_channels=(16,), norm_num_groups=4)
    .to("cuda", torch.bfloat16)
    .requires_grad_(False)
)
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
unet, optimizer = accelerator.prepare(unet, torch.optim.AdamW(unet.parameters(), lr=1e-3))


@torch.no_grad()
def validate():
    latents = torch.randn(1, 4, 8, 8).cuda()
    for t in (1000, 500):
        latents = latents - 0.5 * unet(latents, t).sample
    return vae.decode(latents.to(vae.dtype) if fixed else latents).sample  # culprit


done = 0
try:
    for step in range(1, 13):
        latents = (
            vae.encode(torch.rand(4, 3, 8, 8).to("cuda", vae.dtype)).latent_dist.mode().float()
        )
        noise, sigma = torch.randn_like(latents), torch.rand(4).cuda()
        loss = F.mse_loss(
            unet(torch.lerp(latents, noise, sigma.view(-1, 1, 1, 1)), 1000 * sigma).sample,
            noise - latents,
        )
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        done += 1
        if step % 8 == 0:
            validate()
finally:
    print("SYMPTOM steps completed:", done, "of 12")
