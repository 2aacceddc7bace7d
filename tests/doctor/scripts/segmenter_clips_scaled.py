"""A small UNet segments bright blobs with float16 autocast, RMSprop and gradient clipping.

The gradients are clipped to a norm of 1 while they still carry the loss scale, and the scaler then
divides them again. What is left is far below the optimizer's eps, and little is learned. Cure:
unscale before clipping.

After https://github.com/milesial/Pytorch-UNet/pull/470
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.classification import BinaryJaccardIndex
from torchvision.ops import Conv2dNormActivation as Block

EXPECT = {"cause": "scaler_misuse", "where": ["clip_grad"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = Block(1, 8)
        self.down = Block(8, 16, stride=2)
        self.up = Block(24, 8)
        self.out = nn.Conv2d(8, 1, 1)

    def forward(self, x):
        x = self.stem(x)
        coarse = F.interpolate(self.down(x), scale_factor=2)
        return self.out(self.up(torch.cat([x, coarse], dim=1)))


def batch():
    masks = (F.interpolate(torch.randn(4, 1, 4, 4), size=16, mode="bilinear") > 0.3).float()
    return (masks + 0.4 * torch.randn_like(masks)).cuda(), masks.cuda()


model = UNet().cuda()
optimizer = torch.optim.RMSprop(model.parameters(), lr=2e-3, eps=1e-4)
scaler = torch.amp.GradScaler("cuda")
losses = []
for _ in range(30):
    images, masks = batch()
    with torch.autocast("cuda", dtype=torch.float16):
        loss = F.binary_cross_entropy_with_logits(model(images), masks)
    optimizer.zero_grad(set_to_none=True)
    scaler.scale(loss).backward()
    if fixed:
        scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # culprit
    scaler.step(optimizer)
    scaler.update()
    losses.append(loss.item())
images, masks = batch()
with torch.no_grad():
    iou = BinaryJaccardIndex().cuda()(model.eval()(images).sigmoid(), masks.long())
print(f"SYMPTOM loss {losses[0]:.3f} -> {losses[-1]:.3f}, IoU {iou:.3f}")
