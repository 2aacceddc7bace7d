"""A denoiser for protein backbones trains under Fabric's bf16-mixed precision, and its loss first
aligns the true structure to the prediction.

Fabric casts the coordinates to bfloat16, autocast keeps their covariance in it, and SVD has no
kernel for that type. Cure: align in float32 with autocast off.

After https://github.com/RosettaCommons/foundry/issues/154
"""

import contextlib
import sys

import torch
import torch.nn.functional as F
from lightning.fabric import Fabric
from torch import nn

EXPECT = {"cause": "dtype_error", "where": ["svd"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


@torch.no_grad()
def rigid_align(moving, anchor):
    centre = anchor.mean(1, keepdim=True)
    moving = moving - moving.mean(1, keepdim=True)
    covariance = torch.einsum("bni,bnj->bij", moving, anchor - centre)  # culprit
    u, _, vh = torch.linalg.svd(covariance)  # culprit
    u[..., -1] *= torch.linalg.det(u @ vh).sign()[:, None]
    return moving @ u @ vh + centre


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv1d(3, 32, 5, padding=2), nn.SiLU(), nn.Conv1d(32, 3, 3, padding=1)
        )

    def forward(self, noisy, clean):
        predicted = noisy + self.net(noisy.mT).mT
        if fixed:
            clean, predicted = clean.float(), predicted.float()
        with torch.autocast("cuda", enabled=False) if fixed else contextlib.nullcontext():
            aligned = rigid_align(clean, predicted)  # culprit
        return F.mse_loss(predicted, aligned)


fabric = Fabric(accelerator="cuda", devices=1, precision="bf16-mixed")
model = Denoiser()
model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), lr=5e-3))
losses = []
for _ in range(25):
    clean = (0.3 * torch.randn(8, 40, 3)).cumsum(1)
    clean = fabric.to_device(clean - clean.mean(1, keepdim=True))
    loss = model(clean + 0.6 * torch.randn_like(clean), clean)
    optimizer.zero_grad()
    fabric.backward(loss)
    optimizer.step()
    losses.append(loss.item())
print(f"SYMPTOM aligned error {losses[0]:.3f} -> {losses[-1]:.3f}")
