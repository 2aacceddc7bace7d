"""A speech enhancer is trained with Lightning in bf16-mixed. Its data set scales each pair by the
energy of the noisy recording.

One recording is digital silence, so the factor is infinite and the pair reaches the model as NaN.
The weights are NaN from that batch on. Cure: put a floor under the energy.

After https://github.com/yxlu-0102/MP-SENet/issues/33
"""

import sys

import lightning as L
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"cause": "bad_input", "where": ["encoder"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
rng = np.random.default_rng(0)


class Pairs(torch.utils.data.Dataset):
    def __init__(self):
        self.clean = (0.1 * np.sin(rng.uniform(0.05, 0.3, (96, 1)) * np.arange(512))).astype(
            np.float32
        )
        self.noisy = self.clean + 0.04 * rng.standard_normal((96, 512), dtype=np.float32)
        self.clean[37] = self.noisy[37] = 0  # The microphone was muted.

    def __len__(self):
        return len(self.clean)

    def __getitem__(self, index):
        clean, noisy = self.clean[index], self.noisy[index]
        factor = np.sqrt(len(noisy) / (np.sum(noisy**2) + (1e-8 if fixed else 0)))  # culprit
        return noisy[None] * factor, clean[None] * factor  # culprit


class Enhancer(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Conv1d(1, 16, 16, stride=4, padding=6)
        self.middle = nn.Sequential(nn.PReLU(16), nn.Conv1d(16, 16, 3, padding=1), nn.PReLU(16))
        self.decoder = nn.ConvTranspose1d(16, 1, 16, stride=4, padding=6)
        self.losses = []

    def training_step(self, batch, index):
        noisy, clean = batch
        hidden = self.encoder(noisy)  # culprit
        loss = F.l1_loss(self.decoder(self.middle(hidden)).float(), clean)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-3)


model = Enhancer()
L.Trainer(
    accelerator="cpu",
    precision="bf16-mixed",
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
).fit(model, torch.utils.data.DataLoader(Pairs(), batch_size=4))
print(f"SYMPTOM loss {model.losses[0]:.3f} -> {model.losses[-1]:.3f}")
