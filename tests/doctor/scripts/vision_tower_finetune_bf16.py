"""A SigLIP vision tower held in bfloat16 is fine-tuned on a new task with AdamW at 6e-6.

A step of that size is under half the spacing of nearly every weight, so it rounds away and the
loss hardly moves. Cure: keep float32 weights and compute under bfloat16 autocast.

After https://github.com/NVIDIA-NeMo/Automodel/pull/3444
"""

import sys

import torch
import torch.nn.functional as F
from transformers import SiglipConfig, SiglipForImageClassification

EXPECT = {"cause": "lost_update", "where": ["optim/adam", "addcdiv"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
vision = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "image_size": 32,
    "patch_size": 8,
    "vision_use_head": False,
}
model = SiglipForImageClassification(SiglipConfig(vision_config=vision, num_labels=4))
dtype = torch.float32 if fixed else torch.bfloat16
model.to("cuda", dtype)  # culprit
optimizer = torch.optim.AdamW(model.parameters(), lr=6e-6, weight_decay=0.0)  # culprit
start = torch.cat([p.detach().flatten() for p in model.parameters()])
textures = torch.randn(4, 3, 8, 8).repeat(1, 1, 4, 4)
labels = torch.arange(8) % 4
losses = []
for _ in range(80):
    images = textures[labels] + 0.5 * torch.randn(8, 3, 32, 32)
    with torch.autocast("cuda", dtype=torch.bfloat16):
        loss = F.cross_entropy(model(images.to("cuda", dtype)).logits, labels.cuda())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # culprit
    losses.append(loss.item())
moved = (torch.cat([p.detach().flatten() for p in model.parameters()]) != start).float().mean()
print(
    f"SYMPTOM loss {sum(losses[:5]) / 5:.3f} -> {sum(losses[-5:]) / 5:.3f}, "
    f"{moved:.1%} of weights moved"
)
