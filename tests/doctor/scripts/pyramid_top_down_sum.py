"""A centre-point head is trained under fp16 autocast on a feature pyramid whose lateral
convolutions have no norm, over cached features of a frozen backbone with one very loud channel.

Every lateral fits in float16, but the top-down path adds four of them and the sum does not. The
loss is NaN and the scaler skips every step. Cure: run the neck in float32.

After https://github.com/nullmax-vision/HiP-AD/issues/9
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import FeaturePyramidNetwork

EXPECT = {"cause": "overflow", "where": ["neck", "feature_pyramid_network.py"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.neck = FeaturePyramidNetwork([8] * 4, 32)
        self.head = nn.Sequential(nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 1, 1))

    def forward(self, features):
        with torch.autocast("cuda", dtype=torch.float16, enabled=not fixed):  # culprit
            finest = self.neck(features)["0"]  # culprit
            return self.head(finest)


def batch():
    maps = {str(i): 2000 * torch.randn(4, 8, 16 >> i, 16 >> i).abs() for i in range(4)}
    for level in maps.values():
        level[:, 3] += 42000
    centres = (maps["0"][:, :1] > 2000).float()
    return {k: v.cuda() for k, v in maps.items()}, centres.cuda()


model = Detector().cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
scaler = torch.amp.GradScaler("cuda", init_scale=512)
losses = []
for _step in range(20):
    features, centres = batch()
    loss = F.binary_cross_entropy_with_logits(model(features).float(), centres)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    losses.append(loss.item())
print(f"SYMPTOM loss {losses[0]:.3f} -> {losses[-1]:.3f}, scale {scaler.get_scale():g}")
