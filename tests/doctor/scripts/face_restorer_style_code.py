"""A face restorer (an encoder, a normalised style code, a decoder) is trained in float32 and then
served with .half().

The encoder's code is large, as nothing holds its size down. Its square is inf in float16, the
inverse root is 0, and every face gets the same empty style. The pictures are finite and wrong.
Cure: normalise the code in float32.

After https://github.com/TencentARC/GFPGAN/issues/50
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.functional.image import peak_signal_noise_ratio

EXPECT = {"cause": "overflow", "where": ["style_norm"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


class NormStyleCode(nn.Module):
    def forward(self, code):
        x = code.float() if fixed else code
        x = x * torch.rsqrt((x**2).mean(1, keepdim=True) + 1e-8)  # culprit
        return x.to(code.dtype)


class Restorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, 16, 3, 2, 1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(16, 32, 3, 2, 1),
            nn.LeakyReLU(0.2),
        )
        self.to_code = nn.Linear(32 * 8 * 8, 64)
        nn.init.normal_(self.to_code.weight)  # StyleGAN's unit-variance weights.
        self.style_norm = NormStyleCode()
        self.decoder = nn.Sequential(
            nn.Linear(64, 128), nn.LeakyReLU(0.2), nn.Linear(128, 3 * 4 * 4)
        )

    def forward(self, images):
        style = self.style_norm(self.to_code(self.encoder(images).flatten(1)))
        return F.interpolate(self.decoder(style).view(-1, 3, 4, 4), size=32, mode="bilinear")


basis = torch.randn(4, 3 * 4 * 4) / 6


def faces(n):
    clean = F.interpolate((torch.randn(n, 4) @ basis).view(n, 3, 4, 4), size=32, mode="bilinear")
    clean = (clean + 0.3).clamp(-1, 1)
    damaged = (127.5 * (clean + 0.2 * torch.randn_like(clean))).clamp(-128, 127)  # Centred bytes.
    return damaged.to("cuda"), clean.to("cuda")


model = Restorer().to("cuda")
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
for _ in range(20):
    damaged, clean = faces(32)
    loss = F.l1_loss(model(damaged), clean)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
damaged, clean = faces(16)
with torch.no_grad():
    full = peak_signal_noise_ratio(model.eval()(damaged), clean, data_range=2.0)
    restored = model.half()(damaged.half()).float()
half = peak_signal_noise_ratio(restored, clean, data_range=2.0)
print(
    f"SYMPTOM PSNR {full:.2f} in float32, {half:.2f} in half; spread over faces "
    f"{restored.std(0).mean():.4f}"
)
