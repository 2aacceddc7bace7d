"""A vocoder predicts the real and imaginary parts of a spectrogram and inverts them, with
Accelerate's bf16 mixed precision.

The head's output is bfloat16, which has no complex counterpart, so the first forward pass crashes.
Cure: cast the head's output to float32.

After https://github.com/pytorch/pytorch/issues/95100
"""

import sys

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn

EXPECT = {"cause": "dtype_error", "where": ["view_as_complex"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


class Vocoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv1d(33, 64, 5, padding=2), nn.GELU())
        self.head = nn.Linear(64, 66)
        self.register_buffer("window", torch.hann_window(64))

    def forward(self, features):
        parts = self.head(self.backbone(features).mT).unflatten(-1, (33, 2))
        parts = parts.float() if fixed else parts  # culprit
        spectrum = torch.view_as_complex(parts)  # culprit
        return torch.istft(spectrum.mT, 64, 16, window=self.window)


accelerator = Accelerator(mixed_precision="bf16")
model = Vocoder()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 5e-3))
losses = []
for _ in range(20):
    pitch = torch.randint(1, 4, (8, 1)) / 16
    wave = (0.3 * torch.sin(2 * torch.pi * pitch * torch.arange(512))).to(accelerator.device)
    features = torch.stft(wave, 64, 16, window=model.window, return_complex=True).abs().log1p()
    loss = F.l1_loss(model(features), wave)
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
print(f"SYMPTOM waveform loss {losses[0]:.3f} -> {losses[-1]:.3f}")
