"""A waveform autoencoder with Snake activations and weight norm is trained with Lightning's
16-mixed.

It looks risky: Snake divides by alpha + 1e-9, clips end in digital silence, and the loss takes
logarithms of spectra. Those parts all run in float32, and it trains as it does in float32.

After https://github.com/NVIDIA-NeMo/Speech/pull/7736
"""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.data import DataLoader

EXPECT = {"cause": "healthy", "where": []}

AMP = True
L.seed_everything(0, verbose=False)


class Snake(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(channels, 1))

    def forward(self, x):
        return x + (self.alpha + 1e-9).reciprocal() * torch.sin(self.alpha * x).pow(2)


def log_spectrum(wave):
    window = torch.hann_window(64, device=wave.device)
    spectrum = torch.stft(wave.float()[:, 0], 64, 16, window=window, return_complex=True)
    return (spectrum.abs() + 1e-2).log10()


class Codec(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            weight_norm(nn.Conv1d(1, 16, 8, 4, 2)),
            Snake(16),
            weight_norm(nn.Conv1d(16, 8, 3, 1, 1)),
        )
        self.decoder = nn.Sequential(
            weight_norm(nn.ConvTranspose1d(8, 16, 8, 4, 2)),
            Snake(16),
            weight_norm(nn.Conv1d(16, 1, 7, 1, 3)),
            nn.Tanh(),
        )

    def training_step(self, wave, index):
        output = self.decoder(self.encoder(wave))
        loss = 10 * F.l1_loss(output, wave) + F.l1_loss(log_spectrum(output), log_spectrum(wave))
        losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 3e-3, betas=(0.8, 0.99))


time = torch.arange(512)
waves = 0.5 * torch.sin((0.05 + 0.3 * torch.rand(480, 1, 1)) * time) + 0.01 * torch.randn(
    480, 1, 512
)
waves *= time < torch.randint(300, 513, (480, 1, 1))
losses = []
L.Trainer(
    accelerator="cuda",
    devices=1,
    precision="16-mixed" if AMP else "32-true",
    max_epochs=1,
    gradient_clip_val=10.0,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
).fit(Codec(), DataLoader(waves, 8))
print(f"SYMPTOM none: loss {losses[0]:.3f} -> {sum(losses[-5:]) / 5:.3f}")
