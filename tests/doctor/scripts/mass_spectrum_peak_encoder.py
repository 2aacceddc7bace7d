"""A classifier tells lysine from glutamine by a fragment peak, 0.036 apart in m/z, from
sinusoidal encodings of the mass. It is trained in Lightning's bf16-true mode with Kahan AdamW.

That mode casts the batch to bfloat16, where masses near 147 are 1 apart, so both peaks become one
number and accuracy stays at chance. Cure: bf16-mixed, which leaves the masses in float32.

After https://github.com/wfondrie/depthcharge/pull/82
"""

import sys

import lightning as L
import optimi
import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"cause": "lost_resolution", "where": ["mz_encoder", "precision/half.py"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


class MassEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("wavelength", torch.logspace(-2, 3, 16) / (2 * torch.pi))

    def forward(self, mz):
        phase = mz[..., None] / self.wavelength  # culprit
        return torch.cat([phase.sin(), phase.cos()], -1)


class Residue(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.mz_encoder = MassEncoder()
        self.peaks = nn.Sequential(nn.Linear(32, 64), nn.GELU())
        self.head = nn.Linear(64, 2)
        self.accuracy = []

    def training_step(self, batch, index):
        mz, label = batch
        logits = self.head(self.peaks(self.mz_encoder(mz)).mean(1))
        self.accuracy.append((logits.argmax(1) == label).float().mean().item())
        return F.cross_entropy(logits.float(), label)

    def configure_optimizers(self):
        return optimi.AdamW(self.parameters(), lr=1e-2, foreach=False, triton=False)


labels = torch.randint(2, (3072,))
masses = 100 + 900 * torch.rand(3072, 3)
masses[:, 0] = torch.where(labels == 1, 147.1128, 147.0764) + 0.001 * torch.randn(3072)
model = Residue()
precision = "bf16-mixed" if fixed else "bf16-true"  # culprit
trainer = L.Trainer(
    accelerator="cuda",
    devices=1,
    precision=precision,
    max_epochs=1,
    logger=False,  # culprit
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(
    model, torch.utils.data.DataLoader(list(zip(masses, labels, strict=False)), batch_size=128)
)
print(f"SYMPTOM accuracy over the last five batches {sum(model.accuracy[-5:]) / 5:.3f}")
