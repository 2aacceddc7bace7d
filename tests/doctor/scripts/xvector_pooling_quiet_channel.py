"""An x-vector network learns speakers with Accelerate's bf16 mixed precision.

When a ReLU channel is off for a whole utterance, its variance over time is exactly zero. The
root in the statistics pooling then has an infinite slope and the weights become NaN, in float32
as well. Cure: a small constant under the root.

After https://github.com/manojpamk/pytorch_xvectors/issues/1
"""

import sys

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn

EXPECT = {"cause": "not_precision", "where": ["pooling", "sqrt", "Sqrt"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


class StatisticsPooling(nn.Module):
    def forward(self, frames):
        deviation = (frames.var(-1) + (1e-5 if fixed else 0)).sqrt()  # culprit
        return torch.cat([frames.mean(-1), deviation], 1)


class XVector(nn.Module):
    def __init__(self):
        super().__init__()
        self.tdnn = nn.Sequential(
            nn.Conv1d(20, 32, 5),
            nn.ReLU(),
            nn.BatchNorm1d(32),
            nn.Conv1d(32, 48, 3, dilation=2),
            nn.ReLU(),
            nn.BatchNorm1d(48),
        )
        self.pooling = StatisticsPooling()
        self.classifier = nn.Sequential(nn.Linear(96, 32), nn.ReLU(), nn.Linear(32, 10))

    def forward(self, cepstra):
        return self.classifier(self.pooling(self.tdnn(cepstra)))


accelerator = Accelerator(mixed_precision="bf16")
model = XVector()
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 3e-3))
voices = 0.4 * torch.randn(10, 20, 1)
losses = []
for speakers in torch.randint(10, (24, 16)):
    cepstra = (voices[speakers] + torch.randn(16, 20, 60)).to(accelerator.device)
    loss = F.cross_entropy(model(cepstra), speakers.to(accelerator.device))
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
finite = torch.tensor(losses).isfinite().sum()
print(f"SYMPTOM loss {losses[0]:.3f} -> {losses[-1]:.3f}, {finite} of {len(losses)} losses finite")
