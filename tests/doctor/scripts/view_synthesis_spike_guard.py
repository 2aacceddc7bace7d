"""A small ViT predicts a neighbouring view of a scene under fp16 autocast, and skips any step whose
gradient norm is above a limit.

An overexposed scene trips the guard. The skip also passes over scaler.update(), so the next
unscale_() raises. Cure: update the scaler in every iteration, skipped or not.

After https://github.com/Haian-Jin/LVSM/pull/19
"""

import sys

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer

EXPECT = {"cause": "scaler_misuse", "where": []}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
model = VisionTransformer(
    img_size=16,
    patch_size=4,
    embed_dim=32,
    depth=2,
    num_heads=2,
    num_classes=48,
    global_pool="",
    class_token=False,
).to("cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
scaler = torch.amp.GradScaler("cuda", init_scale=4096)
losses, skipped = [], 0
for step in range(24):
    scene = F.interpolate(torch.rand(8, 3, 3, 3), size=(16, 18), mode="bilinear").to("cuda")
    if step == 9:
        scene = scene * 30  # An HDR capture that was not tone-mapped.
    source, target = scene[..., :16], scene[..., 2:]
    optimizer.zero_grad()
    with torch.autocast("cuda", dtype=torch.float16):
        view = F.fold(model(source).transpose(1, 2), 16, 4, stride=4)
        loss = F.mse_loss(view, target)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)  # culprit
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    if norm > 10:  # culprit
        skipped += 1
        if fixed:
            scaler.update()
        continue  # culprit
    scaler.step(optimizer)
    scaler.update()  # culprit
    losses.append(loss.item())
print(f"SYMPTOM no crash, loss {losses[0]:.3f} -> {losses[-1]:.3f}, {skipped} step skipped")
