"""A small graph network regresses molecular properties with Lightning's 16-mixed precision.

Training is fine. The validation outputs are kept in float16 and scored all at once when the epoch
ends, where the sum of the absolute errors passes 65504 and the metric is inf. Cure: cast the
predictions and targets to float32 before the metric.

After https://github.com/datamol-io/graphium/issues/406
"""

import sys

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.functional import mean_absolute_error

EXPECT = {"cause": "overflow", "where": ["regression/mae.py"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
TASKS = 64
truth = torch.randn(8, TASKS)


def molecules(count, batch):
    atoms = torch.randn(count, 9, 8)
    bonds = (torch.rand(count, 9, 9) < 0.15).float()
    bonds = (bonds + bonds.mT + torch.eye(9)).clamp(max=1)
    labels = atoms.mean(1) @ truth + 0.5 * torch.randn(count, TASKS)
    return list(zip(atoms.split(batch), bonds.split(batch), labels.split(batch), strict=False))


class Predictor(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed, self.message = nn.Linear(8, 32), nn.Linear(32, 32)
        self.head = nn.Linear(32, TASKS)
        self.outputs, self.losses = [], []

    def forward(self, atoms, bonds):
        h = self.embed(atoms)
        return self.head((h + F.relu(self.message(bonds @ h))).mean(1))

    def training_step(self, batch, _):
        loss = F.l1_loss(self(*batch[:2]), batch[2])
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch, _):
        preds = self(*batch[:2])
        self.outputs.append((preds, batch[2].to(preds.dtype)))  # culprit

    def on_validation_epoch_end(self):
        preds, targets = (torch.cat(part) for part in zip(*self.outputs, strict=False))
        if fixed:
            preds, targets = preds.float(), targets.float()
        self.mae = mean_absolute_error(preds, targets).item()  # culprit
        self.outputs.clear()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


model = Predictor()
trainer = L.Trainer(
    accelerator="cuda",
    devices=1,
    precision="16-mixed",
    max_epochs=1,
    num_sanity_val_steps=0,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
train, valid = molecules(1280, 64), molecules(4096, 512)
trainer.fit(model, DataLoader(train, batch_size=None), DataLoader(valid, batch_size=None))
print(
    f"SYMPTOM training loss {model.losses[0]:.3f} -> {model.losses[-1]:.3f}, "
    f"validation MAE {model.mae:.3f}"
)
