"""A float16 noise-predicting UNet is sampled with DDIM, with zero terminal SNR and trailing
timesteps switched on.

The first timestep has an alpha of exactly zero, and recovering the clean sample from predicted
noise divides by it. The images are NaN, in float32 too. Cure: do not rescale the betas for a model
that predicts noise.

After https://github.com/huggingface/diffusers/issues/5103
"""

import sys

import torch
from diffusers import DDIMScheduler, UNet2DConditionModel

EXPECT = {"cause": "not_precision", "where": ["scheduling_ddim.py"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
dtype = torch.float16
unet = (
    UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
    )
    .to("cuda", dtype)
    .eval()
)
base = {
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
    "clip_sample": False,
}
scheduler = DDIMScheduler(
    **base, timestep_spacing="trailing", rescale_betas_zero_snr=not fixed
)  # culprit
scheduler.set_timesteps(10)
prompts = torch.randn(2, 6, 16).to("cuda", dtype)
latents = torch.randn(1, 4, 8, 8).to("cuda", dtype)
with torch.no_grad():
    for t in scheduler.timesteps:
        plain, prompted = unet(torch.cat([latents] * 2), t, prompts).sample.chunk(2)
        noise = plain + 5 * (prompted - plain)
        latents = scheduler.step(noise, t, latents).prev_sample  # culprit
print(f"SYMPTOM {int((~latents.isfinite()).sum())} of {latents.numel()} latents not finite")
