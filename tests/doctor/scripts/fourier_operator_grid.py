"""A Fourier neural operator learns a diffusion step on a 16 x 16 grid with Accelerate's fp16 mode.

The lifting convolution hands a float16 field to the FFT, which returns a complex32 spectrum.
Autocast leaves complex tensors alone, so the product with the complex64 weights crashes in the
first step. Cure: run the FFT in float32.

After https://github.com/neuraloperator/neuraloperator/pull/172
"""

import sys

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn

EXPECT = {"cause": "dtype_error", "where": ["spectral", "fft", "einsum", "bmm"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


class SpectralConv(nn.Module):
    def __init__(self, width, modes):
        super().__init__()
        self.modes = modes
        self.weight = nn.Parameter(torch.randn(width, width, modes, modes, 2) / width**2)

    def forward(self, x):
        spectrum = torch.fft.rfft2(x.float() if fixed else x)  # culprit
        m = self.modes
        mixed = torch.zeros_like(spectrum)
        weight = torch.view_as_complex(self.weight)
        low = spectrum[..., :m, :m]
        mixed[..., :m, :m] = torch.einsum("bixy,ioxy->boxy", low, weight)  # culprit
        return torch.fft.irfft2(mixed, s=x.shape[-2:])


class Operator(nn.Module):
    def __init__(self):
        super().__init__()
        self.lift = nn.Conv2d(1, 8, 1)
        self.spectral = SpectralConv(8, 6)
        self.skip = nn.Conv2d(8, 8, 1)
        self.project = nn.Conv2d(8, 1, 1)

    def forward(self, x):
        x = self.lift(x)
        return self.project(F.gelu(self.spectral(x) + self.skip(x)))


accelerator = Accelerator(mixed_precision="fp16")
model = Operator()
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=1e-2))
losses = []
for _ in range(30):
    field = 3 * F.avg_pool2d(torch.randn(8, 1, 18, 18), 3, 1).to(accelerator.device)
    later = F.avg_pool2d(F.pad(field, (1, 1, 1, 1), mode="circular"), 3, 1)
    loss = F.mse_loss(model(field), later)
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()
    losses.append(loss.item())
print(f"SYMPTOM loss {losses[0]:.3f} -> {losses[-1]:.3f}")
