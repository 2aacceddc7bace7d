"""A diffusion model's CLIP text encoder is tuned on a new subject, with all weights in bfloat16.

At the usual text encoder rate of 3e-6, nearly every step is less than half the gap between two
bfloat16 weights, so the encoder comes out almost as it went in. Cure: keep the trained weights in
float32 and use autocast.

After https://github.com/pytorch/pytorch/issues/120376
"""

import sys

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel

EXPECT = {"cause": "lost_update", "where": ["AdamW", "optim/adam"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
config = CLIPTextConfig(
    vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2,
    num_attention_heads=2, max_position_embeddings=8, bos_token_id=0, eos_token_id=2,
)  # fmt: skip
encoder = CLIPTextModel(config)
encoder.to("cuda", torch.float32 if fixed else torch.bfloat16)  # culprit
unet = UNet2DConditionModel(
    block_out_channels=(16,),
    down_block_types=("CrossAttnDownBlock2D",),
    up_block_types=("CrossAttnUpBlock2D",),
    layers_per_block=1,
    cross_attention_dim=32,
    attention_head_dim=2,
    norm_num_groups=4,
)
unet.to("cuda", torch.bfloat16).requires_grad_(False)
scheduler = DDPMScheduler()
optimizer = torch.optim.AdamW(encoder.parameters(), lr=3e-6, weight_decay=0)
start = torch.cat([p.detach().float().flatten() for p in encoder.parameters()])
captions = torch.randint(3, 64, (4, 8)).cuda()
latents = torch.randn(4, 4, 8, 8).cuda()
for _ in range(25):
    noise = torch.randn_like(latents)
    t = torch.randint(1000, (4,)).cuda()
    with torch.autocast("cuda", dtype=torch.bfloat16):
        context = encoder(captions).last_hidden_state
        output = unet(scheduler.add_noise(latents, noise, t), t, context).sample
    loss = F.mse_loss(output.float(), noise)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # culprit
moved = torch.cat([p.detach().float().flatten() for p in encoder.parameters()]) - start
print(
    f"SYMPTOM {(moved != 0).float().mean():.1%} of the encoder's weights changed, "
    f"by {moved.abs().mean():.2e} on average"
)
