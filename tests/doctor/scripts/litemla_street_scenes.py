"""A segmenter with EfficientViT's ReLU linear attention trains under fp16 with Accelerate, on a
growing crop size.

Keys and values are summed over all pixels, then multiplied by the queries. On the large crops that
product passes 65504, the loss is NaN and every step is skipped. Cure: do both products and the
division in float32.

After https://github.com/mit-han-lab/efficientvit/issues/110
"""

import sys

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn

EXPECT = {"cause": "overflow", "where": ["lite_mla"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


class LinearAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Conv2d(width, 3 * width, 1, bias=False)
        nn.init.kaiming_normal_(self.qkv.weight)

    def forward(self, x):
        qkv = self.qkv(x).flatten(2)
        with torch.autocast("cuda", enabled=not fixed):
            q, k, v = (qkv.float() if fixed else qkv).chunk(3, dim=1)
            v = F.pad(v, (0, 0, 0, 1), value=1.0)
            summary = v @ k.relu().transpose(1, 2)  # culprit
            out = summary @ q.relu()  # culprit
            out = out[:, :-1] / (out[:, -1:] + 1e-5)
        return x + out.reshape(x.shape)


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 1), nn.GroupNorm(4, 32), nn.Hardswish())
        self.lite_mla = LinearAttention(32)
        self.head = nn.Conv2d(32, 3, 1)

    def forward(self, images):
        return self.head(self.lite_mla(self.stem(images)))


accelerator = Accelerator(mixed_precision="fp16")
model = Segmenter()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=3e-3))
losses, skipped = [], 0
for size in [32] * 10 + [128] * 8:
    images = F.interpolate(torch.randn(1, 3, 8, 8), size=size, mode="bilinear").to(
        accelerator.device
    )
    loss = F.cross_entropy(model(images), images.argmax(1))
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()
    skipped += accelerator.optimizer_step_was_skipped
    losses.append(loss.item())
print(
    f"SYMPTOM loss {losses[0]:.3f} -> {losses[9]:.3f} -> {losses[-1]:.3f}, "
    f"{skipped} of 18 steps skipped"
)
