"""A voxel radiance field is fitted to pixel colours, in a loop adapted from a NeRF example.

The loss goes through the scaler, but the step is the optimizer's own. The example's Adam hid
this. With SGD the gradients, 1024 times too large, saturate the colours and the fit is lost.
Cure: scaler.step and scaler.update.

After https://github.com/nerfstudio-project/nerfacc/issues/307
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.functional.image import peak_signal_noise_ratio

EXPECT = {"cause": "scaler_misuse", "where": []}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.grid = nn.Parameter(torch.randn(1, 16, 4, 4, 4))
        self.mlp = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))

    def forward(self, points):
        features = F.grid_sample(self.grid, points[None, None], align_corners=True)[0, :, 0]
        out = self.mlp(features.permute(1, 2, 0)).float()
        depth = 0.4 * F.softplus(out[..., :1])
        weights = (1 - torch.exp(-depth)) * torch.exp(depth - depth.cumsum(1))
        return (weights * out[..., 1:].sigmoid()).sum(1)


field = Field().cuda()
optimizer = torch.optim.SGD(field.parameters(), lr=1.0, momentum=0.9)
grad_scaler = torch.amp.GradScaler("cuda", init_scale=2**10)
psnr = []
for _ in range(50):
    xy = 2 * torch.rand(128, 2) - 1
    pixels = (0.5 + 0.4 * torch.sin(xy @ torch.tensor([[2.0, 0.0, 1.0], [0.0, 2.0, -1.0]]))).cuda()
    z = torch.linspace(-1, 1, 12).expand(128, 12)
    points = torch.cat([xy[:, None].expand(128, 12, 2), z[..., None]], -1).cuda()
    with torch.autocast("cuda", dtype=torch.float16):
        rgb = field(points)
        loss = F.smooth_l1_loss(rgb, pixels)
    optimizer.zero_grad()
    grad_scaler.scale(loss).backward()
    if fixed:
        grad_scaler.step(optimizer)
        grad_scaler.update()
    else:
        optimizer.step()  # culprit
    psnr.append(peak_signal_noise_ratio(rgb.detach(), pixels, data_range=1.0).item())
print(f"SYMPTOM PSNR {psnr[0]:.1f} -> {psnr[-1]:.1f} dB")
