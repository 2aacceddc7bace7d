"""A beat tracker is trained with Lightning's bf16-true on recordings of 1536 frames. It has to
carry a steady pulse through passages where nothing is heard, from its sinusoidal positions.

The positions are counted in the model's type. bfloat16 has only every eighth integer past 1024, so
neighbouring frames share a code, and late beats cannot be placed. Cure: compute the encoding in
float32 and cast the result.

After https://github.com/wfondrie/depthcharge/pull/82
"""

import math
import sys

import lightning as L
import torch
import torch.nn.functional as F
from optimi import AdamW
from torch import nn

EXPECT = {"cause": "lost_resolution", "where": ["positions"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
FRAMES = 1536


class Sinusoids(nn.Module):
    def forward(self, x):
        dtype = torch.float32 if fixed else x.dtype  # culprit
        frame = torch.arange(x.shape[1], device=x.device).to(dtype)  # culprit
        rate = 2 * math.pi / 2.0 ** torch.arange(2, 10, device=x.device, dtype=dtype)
        angle = frame[:, None] * rate  # culprit
        return x + torch.cat([angle.sin(), angle.cos()], -1).to(x.dtype)


class Tracker(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.front = nn.Linear(12, 16)
        self.positions = Sinusoids()
        self.head = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))

    def forward(self, mel):
        return self.head(self.positions(self.front(mel)))

    def training_step(self, batch, index):
        mel, phase = batch
        return F.cross_entropy(self(mel).float().transpose(1, 2), phase)

    def configure_optimizers(self):
        return AdamW(self.parameters(), lr=2e-2, kahan_sum=True, foreach=False, triton=False)


phase = (torch.arange(FRAMES) % 4).expand(60, -1)
mel = 0.3 * torch.randn(60, FRAMES, 12)
mel[:, :64, 0] += phase[:, :64] == 0  # Only the count-in is heard.
model = Tracker()
L.Trainer(
    accelerator="cpu",
    precision="bf16-true",
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
).fit(model, torch.utils.data.DataLoader(torch.utils.data.TensorDataset(mel, phase), batch_size=2))
with torch.no_grad():
    right = (model(mel[:2].bfloat16()).argmax(-1) == phase[:2]).float()
print(
    f"SYMPTOM beat phase accuracy {right[:, :256].mean():.2f} early, "
    f"{right[:, 1024:].mean():.2f} late"
)
