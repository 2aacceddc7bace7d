"""A LoFTR-style coarse matcher learns correspondences between padded image pairs, with Lightning's
16-mixed precision.

Scores of padded cells are filled with -1e9, which float16 cannot hold, so the first step crashes.
Cure: make the scores float32 before they are masked.

After https://github.com/zju3dv/LoFTR/issues/285
"""

import sys

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"cause": "overflow or dtype_error", "where": ["coarse_matching", "masked_fill"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
INF = 1e9  # culprit
losses = []


class CoarseMatching(nn.Module):
    def forward(self, first, second, valid):
        scores = torch.einsum("nlc,nsc->nls", first, second) / first.shape[-1] / 0.1
        if fixed:
            scores = scores.float()
        scores.masked_fill_(~(valid[:, :, None] & valid[:, None]), -INF)  # culprit
        return scores.softmax(1) * scores.softmax(2)


class Matcher(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(1, 32, 4, 4), nn.GELU(), nn.Conv2d(32, 32, 1))
        self.coarse_matching = CoarseMatching()

    def training_step(self, batch, _):
        left, right, valid = batch
        first, second = (self.backbone(x).flatten(2).transpose(1, 2) for x in (left, right))
        confidence = self.coarse_matching(first, second, valid).diagonal(dim1=1, dim2=2)
        loss = -confidence[valid].clamp(min=1e-6).log().mean()
        losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=8e-3)


valid = (torch.arange(8)[:, None] < torch.randint(5, 9, (160, 1, 1))).expand(-1, 8, 8)
inside = F.interpolate(valid[:, None].float(), size=32)
left = torch.randn(160, 1, 32, 32) * inside
right = (left + 0.3 * torch.randn_like(left)) * inside
pairs = torch.utils.data.TensorDataset(left, right, valid.flatten(1))
L.Trainer(accelerator="cuda", devices=1, precision="16-mixed", max_epochs=1, barebones=True).fit(
    Matcher(), torch.utils.data.DataLoader(pairs, batch_size=8)
)
print(f"SYMPTOM no crash, loss {losses[0]:.3f} -> {losses[-1]:.3f}")
