"""A SMOKE-style monocular 3D detector on a timm backbone regresses each car's heading under fp16
autocast.

The decoder writes float32 angles (the camera ray's angle is float32) by index into a buffer made
from the half-precision predictions, and crashes. Cure: decode in float32.

After https://github.com/open-mmlab/mmdetection3d/issues/1842
"""

import math
import sys

import torch
import torch.nn.functional as F
from timm.models.resnet import BasicBlock, ResNet

EXPECT = {"cause": "dtype_error", "where": ["index_put"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


def decode_heading(vector, location, visible):
    if fixed:
        vector = vector.float()
    ray = torch.atan(location[:, 0] / location[:, 2])
    alpha = torch.atan2(vector[:, 0], vector[:, 1] + 1)
    heading = vector.new_zeros(len(vector))  # culprit
    heading[visible] = (alpha + ray)[visible]  # culprit
    return heading


model = ResNet(
    BasicBlock, (1, 1, 1, 1), channels=(8, 8, 16, 16), stem_width=8, stem_type="deep", num_classes=2
)
model.to("cuda")
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
scaler = torch.amp.GradScaler("cuda", init_scale=512)
losses = []
for _ in range(20):
    alpha = (torch.rand(16, device="cuda") - 0.5) * math.pi / 2
    location = torch.randn(16, 3, device="cuda") * 2 + torch.tensor([0, 1, 25], device="cuda")
    target = alpha + torch.atan(location[:, 0] / location[:, 2])
    visible = torch.rand(16, device="cuda") < 0.8
    crops = 0.3 * torch.randn(16, 3, 32, 32, device="cuda") + alpha[:, None, None, None]
    with torch.autocast("cuda", dtype=torch.float16):
        heading = decode_heading(model(crops), location, visible)
        loss = F.l1_loss(heading[visible], target[visible])
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    losses.append(loss.item())
print(f"SYMPTOM no crash, heading error {losses[0]:.3f} -> {losses[-1]:.3f}")
