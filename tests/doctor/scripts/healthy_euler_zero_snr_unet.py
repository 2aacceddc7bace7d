"""A small UNet learns v-prediction on a zero-terminal-SNR schedule under fp16 autocast, and is
sampled with the Euler scheduler.

The first sigma is 4096, so the half-precision latents start above 10000. They stay in range and the
scheduler steps in float32. Nothing goes wrong and no cure is needed: loss and samples are as in
float32.

After https://github.com/huggingface/diffusers/pull/7006
"""

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, EulerDiscreteScheduler, UNet2DModel

EXPECT = {"cause": "healthy", "where": []}

torch.manual_seed(0)
unet = UNet2DModel(
    sample_size=8,
    in_channels=2,
    out_channels=2,
    layers_per_block=1,
    block_out_channels=(16,),
    norm_num_groups=4,
    down_block_types=("DownBlock2D",),
    up_block_types=("UpBlock2D",),
).to("cuda")
schedule = {
    "prediction_type": "v_prediction",
    "rescale_betas_zero_snr": True,
    "timestep_spacing": "trailing",
}
noiser = DDPMScheduler(**schedule)
optimizer = torch.optim.AdamW(unet.parameters(), lr=3e-3)
scaler = torch.amp.GradScaler("cuda")
losses = []
for _ in range(24):
    clean = 0.6 + 0.2 * torch.randn(8, 2, 1, 1, device="cuda").expand(-1, -1, 8, 8)
    noise, t = torch.randn(8, 2, 8, 8, device="cuda"), torch.randint(1000, (8,), device="cuda")
    with torch.autocast("cuda", dtype=torch.float16):
        predicted = unet(noiser.add_noise(clean, noise, t), t).sample
    loss = F.mse_loss(predicted.float(), noiser.get_velocity(clean, noise, t))
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    losses.append(loss.item())

sampler = EulerDiscreteScheduler(**schedule)
sampler.set_timesteps(10, device="cuda")
latents = (torch.randn(4, 2, 8, 8, device="cuda") * sampler.init_noise_sigma).to(torch.float16)
largest = latents.abs().max().item()
with torch.no_grad(), torch.autocast("cuda", dtype=torch.float16):
    for t in sampler.timesteps:
        latents = sampler.step(
            unet.eval()(sampler.scale_model_input(latents, t), t).sample, t, latents
        ).prev_sample
print(
    f"SYMPTOM none: loss {losses[0]:.3f} -> {losses[-1]:.3f}, latents from {largest:.0f} "
    f"to mean {latents.float().mean():.3f}, deviation {latents.float().std():.3f}"
)
