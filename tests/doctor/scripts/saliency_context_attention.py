"""A salient-object network with context attention is trained in Lightning's 16-mixed mode.

Each pixel attends to a foreground and a background summary, which are sums over the whole map
and are not normalised. At this resolution the query-key product passes 65504 and the softmax
gives NaN. Cure: compute the attention in float32.

After https://github.com/plemeri/InSPyReNet/issues/36
"""

import sys

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"cause": "overflow", "where": ["context", "bmm"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


class ContextAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))

    def forward(self, x, coarse):
        pixels = x.flatten(2).transpose(1, 2)
        p = coarse.sigmoid().flatten(2)
        summaries = torch.cat([p, 1 - p], 1) @ pixels
        q, k = self.query(pixels), self.key(summaries)
        v = self.value(F.layer_norm(summaries, summaries.shape[-1:]))
        with torch.autocast("cuda", dtype=torch.float16, enabled=not fixed):  # culprit
            if fixed:
                q, k = q.float(), k.float()
            scores = torch.bmm(q, k.transpose(1, 2))  # culprit
            weights = (scores * q.shape[-1] ** -0.5).softmax(-1)
        return x + (weights @ v).transpose(1, 2).reshape(x.shape)


class Saliency(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 1), nn.BatchNorm2d(16), nn.ReLU())
        self.coarse, self.out = nn.Conv2d(16, 1, 1), nn.Conv2d(16, 1, 1)
        self.context = ContextAttention(16)
        self.losses = []

    def training_step(self, batch, index):
        image, mask = batch
        x = self.stem(image)
        logits = self.out(self.context(x, self.coarse(x).detach()))
        loss = F.binary_cross_entropy_with_logits(logits, mask)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


masks = F.interpolate((torch.rand(10, 1, 4, 4) > 0.6).float(), size=320)
images = masks + 0.6 * torch.randn(10, 3, 320, 320)
model = Saliency()
L.Trainer(
    accelerator="cuda",
    devices=1,
    precision="16-mixed",
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
).fit(model, torch.utils.data.DataLoader(list(zip(images, masks, strict=False))))
bad = sum(x != x for x in model.losses)
print(f"SYMPTOM loss {model.losses[0]:.3f} -> {model.losses[-1]:.3f}, {bad} of 10 are NaN")
