"""A GCN classifies the nodes of sampled subgraphs under fp16 autocast.

Degrees are counted in the features' type and guarded with 1e-10, which is 0 in float16. Once a
sample holds a node without neighbours, its factor is inf, and the loss is NaN for that batch.
Cure: keep the degrees and their inverse root in float32.

After https://github.com/mlx-graphs/mlx-graphs/pull/18
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"cause": "underflow", "where": ["conv1"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


class GraphConv(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.neighbours = nn.Linear(inputs, outputs, bias=False)
        self.root = nn.Linear(inputs, outputs)

    def forward(self, x, source, target):
        h = self.neighbours(x)
        degree = torch.bincount(target, minlength=len(x)).to(
            torch.float32 if fixed else h.dtype
        )  # culprit
        factor = 1 / (degree[:, None] + 1e-10).sqrt()  # culprit
        messages = (h * factor)[source]
        total = messages.new_zeros(h.shape).index_add(0, target, messages)
        return total * factor + self.root(x)


class GCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = GraphConv(16, 32)
        self.conv2 = GraphConv(32, 4)

    def forward(self, x, source, target):
        return self.conv2(self.conv1(x, source, target).relu(), source, target)


labels = torch.randint(4, (600,))
features = torch.randn(4, 16)[labels] + 2 * torch.randn(600, 16)
links = torch.rand(600, 600) < torch.where(labels[:, None] == labels, 0.075, 0.005)
links = links.triu(1) | links.triu(1).T
model = GCN().to("cuda")
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cuda")
losses = []
for _ in range(30):
    nodes = torch.randperm(600)[:220]
    source, target = links[nodes][:, nodes].nonzero().T.to("cuda")
    with torch.autocast("cuda", dtype=torch.float16):
        loss = F.cross_entropy(
            model(features[nodes].to("cuda"), source, target), labels[nodes].to("cuda")
        )
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    losses.append(loss.item())
bad = int(torch.tensor(losses).isnan().sum())
print(
    f"SYMPTOM {bad} of 30 losses are NaN, last loss {losses[-1]:.3f}, scale {scaler.get_scale():g}"
)
