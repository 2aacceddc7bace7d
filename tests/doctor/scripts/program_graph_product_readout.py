"""A graph network classifies program graphs under bf16 autocast, and pools nodes by a product.

On the first graph of over a thousand nodes the product of the gates is infinite, in float32 as
well, and the norm after it gives NaN. Cure: pool by the geometric mean, in log space.

After https://github.com/pyg-team/pytorch_geometric/issues/8726
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"cause": "not_precision", "where": ["pool", "prod"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


class ProductPool(nn.Module):
    def forward(self, gates):
        return gates.log().mean(0).exp() if fixed else gates.prod(0)  # culprit


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 24)
        self.own, self.neighbours = nn.Linear(24, 24), nn.Linear(24, 24)
        self.pool = ProductPool()
        self.head = nn.Sequential(nn.LayerNorm(24), nn.Linear(24, 2))

    def forward(self, kinds, source, target):
        x = self.embed(kinds)
        messages = torch.zeros_like(x).index_add(0, target, x[source])
        gates = 0.5 + F.softplus((self.own(x) + self.neighbours(messages)).float())
        return self.head(self.pool(gates))  # culprit


def graph(size, label):
    kinds = torch.randint(6, (size,)) + 4 * label
    return kinds.cuda(), torch.randint(size, (size - 1,)).cuda(), torch.arange(1, size).cuda()


model = Network().cuda()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
labels = torch.tensor([0, 1, 0, 1]).cuda()
losses = []
for step in range(20):
    sizes = torch.randint(8, 20, (4,)).tolist()
    if step in (6, 15):
        sizes[2] = 1319
    with torch.autocast("cuda", dtype=torch.bfloat16):
        logits = torch.stack([model(*graph(n, i % 2)) for i, n in enumerate(sizes)])
        loss = F.cross_entropy(logits, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"SYMPTOM loss {losses[0]:.3f}, {losses[5]:.3f} at step 5, {losses[-1]:.3f} at the end")
