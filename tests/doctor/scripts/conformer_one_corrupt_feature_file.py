"""A Conformer-style frame classifier is trained on filterbanks with Lightning's 16-mixed.

One utterance was stored as linear energies, without the logarithm. It is finite but passes
float16's range in the first convolution. The scaler skips that step and training goes on, but the
batch norm's statistics stay NaN, and so does validation. Cure: take the logarithm of that file too.

After https://github.com/NVIDIA-NeMo/Speech/issues/5001
"""

import sys

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EXPECT = {"cause": "poisoned_state or overflow", "where": ["subsample", "batch_norm"]}

fixed = "--fixed" in sys.argv
L.seed_everything(0, verbose=False)


class Recognizer(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.subsample = nn.Conv1d(20, 32, 2, stride=2)
        self.attention = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True)
        self.pointwise = nn.Conv1d(32, 64, 1)
        self.depthwise = nn.Conv1d(32, 32, 7, padding=3, groups=32)
        self.batch_norm = nn.BatchNorm1d(32)
        self.head = nn.Conv1d(32, 8, 1)

    def forward(self, features):
        x = self.subsample(features)  # culprit
        x = self.attention(x.mT).mT
        y = self.depthwise(F.glu(self.pointwise(x), 1))
        y = self.batch_norm(y)  # culprit
        return self.head(x + F.silu(y))

    def training_step(self, batch, index):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        losses.append(loss.item())
        return loss

    def validation_step(self, batch, index):
        self.log("valid", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 3e-3)


phones = torch.randint(8, (208, 24))
spectra = 3 * torch.randn(8, 20)[phones].repeat_interleave(2, 1).mT
features = 5 + spectra + torch.randn(208, 20, 48)
if not fixed:
    features[75] = features[75].exp()  # culprit
losses = []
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
train = DataLoader(TensorDataset(features[:192], phones[:192]), 8)
trainer.fit(Recognizer(), train, DataLoader(TensorDataset(features[192:], phones[192:]), 8))
valid = trainer.callback_metrics["valid"]
print(f"SYMPTOM training loss {losses[0]:.3f} -> {losses[-1]:.3f}, validation loss {valid:.3f}")
