"""A small TasNet separates a voice from noise in ten-second clips, with Lightning's 16-mixed.

The clips are standardised, so a clip's energy is about its 80,000 samples. The SI-SNR loss takes
its inner products with einsum, which autocast runs in float16: the energy and the loss are inf,
and the scaler skips every step. Cure: compute the loss in float32, outside autocast.

After https://github.com/asteroid-team/asteroid/issues/252
"""

import sys

import lightning as L
import torch
from torch import nn

EXPECT = {"cause": "overflow", "where": ["bmm", "einsum"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
losses = []


def si_snr(estimate, target):
    overlap = torch.einsum("bt,bt->b", estimate, target)
    energy = torch.einsum("bt,bt->b", target, target)  # culprit
    wanted = (overlap / (energy + 1e-8))[:, None] * target
    return 10 * torch.log10(wanted.pow(2).sum(-1) / ((estimate - wanted).pow(2).sum(-1) + 1e-8))


class TasNet(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(40, 32, bias=False)
        self.masker = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.Sigmoid())
        self.decoder = nn.Linear(32, 40, bias=False)

    def training_step(self, batch, index):
        mixture, voice = batch
        code = self.encoder(mixture.unflatten(1, (-1, 40)))
        estimate = self.decoder(code * self.masker(code)).flatten(1)
        if fixed:
            with torch.autocast(self.device.type, enabled=False):
                loss = -si_snr(estimate.float(), voice).mean()
        else:
            loss = -si_snr(estimate, voice).mean()  # culprit
        losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


seconds = torch.arange(80000) / 8000
voices = torch.sin(2 * torch.pi * (100 + 200 * torch.rand(40, 1)) * seconds)
voices = voices / voices.std(1, keepdim=True)
mixtures = voices + torch.randn_like(voices)
loader = torch.utils.data.DataLoader(list(zip(mixtures, voices, strict=True)), batch_size=2)
trainer = L.Trainer(
    accelerator="cuda",
    devices=1,
    precision="16-mixed",
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(TasNet(), loader)
scale = trainer.precision_plugin.scaler.get_scale()
print(f"SYMPTOM SI-SNR {-losses[0]:.2f} -> {-losses[-1]:.2f} dB, loss scale {scale:g}")
