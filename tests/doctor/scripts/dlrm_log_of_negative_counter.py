"""A DLRM click model is trained under bf16 mixed precision on counters stored as log(x + 3).

A few rows hold -3 in one counter, so preprocessing has left -inf in the data set. The loss turns
NaN at the first batch with such a row. Cure: clip the counters at zero before the logarithm.

After https://github.com/facebookresearch/dlrm/issues/363
"""

import sys

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn

EXPECT = {"cause": "bad_input", "where": ["bottom.0"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
rng = np.random.default_rng(0)
counters = rng.geometric(0.08, (2560, 13)) - 1
counters[:, 1] -= rng.choice(3, 2560)
counters[[1100, 1930], 1] = -3
ids = rng.integers(40, size=(2560, 4))
clicks = ((ids[:, 0] < 20) & (counters[:, 0] > 4)).astype(np.float32)
dense = np.log((counters.clip(0) if fixed else counters) + 3).astype(np.float32)  # culprit


class DLRM(nn.Module):
    def __init__(self):
        super().__init__()
        self.bottom = nn.Sequential(nn.Linear(13, 32), nn.ReLU(), nn.Linear(32, 8))
        self.tables = nn.ModuleList(nn.Embedding(40, 8) for _ in range(4))
        self.top = nn.Sequential(nn.Linear(33, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, dense, ids):
        x = self.bottom(dense)  # culprit
        fields = torch.stack([x.float()] + [t(ids[:, i]) for i, t in enumerate(self.tables)], 1)
        pairs = (fields @ fields.transpose(1, 2)).flatten(1)
        return self.top(torch.cat([x, pairs], 1))[:, 0]


accelerator = Accelerator(mixed_precision="bf16")
model = DLRM()
data = torch.utils.data.TensorDataset(*map(torch.from_numpy, (dense, ids, clicks)))
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.Adagrad(model.parameters(), lr=0.05), torch.utils.data.DataLoader(data, 128)
)
losses = []
for x, sparse, y in loader:
    loss = F.binary_cross_entropy_with_logits(model(x, sparse), y)  # culprit
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()
    losses.append(loss.item())
print(f"SYMPTOM loss {losses[0]:.3f} -> {losses[-1]:.3f}, {np.isnan(losses).sum()} of 20 are NaN")
