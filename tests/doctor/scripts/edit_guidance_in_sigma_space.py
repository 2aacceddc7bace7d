"""An image editing UNet samples in float16 with a zero-terminal-SNR Euler schedule.

Guidance is applied to the predicted clean images, so each prediction is first multiplied by sigma,
which starts at 4096. The guided sum passes 65504 and the picture comes out as NaN. Cure: guide the
network's own outputs, which is the same algebra.

After https://github.com/huggingface/diffusers/issues/6981
"""

import sys

import torch
from diffusers import EulerDiscreteScheduler, UNet2DConditionModel

EXPECT = {"cause": "overflow", "where": []}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
unet = UNet2DConditionModel(
    in_channels=8,
    block_out_channels=(16, 32),
    down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    layers_per_block=1,
    cross_attention_dim=16,
    norm_num_groups=8,
)
unet.conv_out.weight.data *= 3  # Outputs of unit variance, as a trained model has.
unet = unet.to("cuda", torch.float16).eval()
scheduler = EulerDiscreteScheduler(
    prediction_type="v_prediction", rescale_betas_zero_snr=True, timestep_spacing="trailing"
)
scheduler.set_timesteps(6, device="cuda")
half = {"device": "cuda", "dtype": torch.float16}
prompt, empty = 4 * torch.randn(2, 1, 6, 16, **half)
source = torch.randn(1, 4, 16, 16, **half)
texts = torch.cat([prompt, empty, empty])
sources = torch.cat([source, source, torch.zeros_like(source)])
latents = torch.randn(1, 4, 16, 16, **half) * scheduler.init_noise_sigma
with torch.no_grad():
    for t, sigma in zip(scheduler.timesteps, scheduler.sigmas, strict=False):
        stacked = torch.cat([latents] * 3)
        inputs = torch.cat([scheduler.scale_model_input(stacked, t), sources], dim=1)
        output = unet(inputs, t, texts).sample
        if not fixed:
            output = stacked - sigma * output  # culprit
        text, image, plain = output.chunk(3)
        guided = plain + 7.5 * (text - image) + 1.5 * (image - plain)  # culprit
        if not fixed:
            guided = (guided - latents) / -sigma  # culprit
        latents = scheduler.step(guided, t, latents).prev_sample
bad = (~latents.isfinite()).float().mean()
print(f"SYMPTOM {bad:.0%} of the latents are not finite, deviation {latents.float().std():.3f}")
