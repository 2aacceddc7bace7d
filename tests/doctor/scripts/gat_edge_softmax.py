"""A graph attention network is trained in float32 on word counts and then served in float16.

Its softmax over each node's edges exponentiates the raw scores. Those of long documents pass 11,
so exp gives inf in float16 and those nodes and their neighbours come out NaN. Cure: subtract each
node's largest score first.

After https://github.com/pyg-team/pytorch_geometric/issues/53
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.functional.classification import multiclass_accuracy

EXPECT = {"cause": "overflow", "where": ["aten.exp"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


def edge_softmax(scores, index, nodes):
    if fixed:
        top = scores.new_zeros(nodes).scatter_reduce(
            0, index, scores.detach(), "amax", include_self=False
        )
        scores = scores - top[index]
    weights = scores.exp()  # culprit
    return weights / weights.new_zeros(nodes).index_add(0, index, weights)[index]


class GATConv(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.lin = nn.Linear(inputs, outputs, bias=False)
        self.att = nn.Linear(2 * outputs, 1, bias=False)

    def forward(self, x, source, target):
        x = self.lin(x)
        scores = F.leaky_relu(self.att(torch.cat([x[source], x[target]], -1))[:, 0], 0.2)
        alpha = edge_softmax(scores, target, len(x))
        return torch.zeros_like(x).index_add(0, target, alpha[:, None] * x[source])


class GAT(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = GATConv(48, 16), GATConv(16, 4)

    def forward(self, x, *edges):
        return self.conv2(F.elu(self.conv1(x, *edges)), *edges)


nodes = torch.arange(400)
labels = nodes % 4
length = (0.5 * torch.randn(400, 1)).exp()
counts = torch.poisson(length * torch.rand(4, 48)[labels]).cuda()
target = nodes.repeat(5)
source = torch.cat([nodes, (target[400:] + 4 * torch.randint(100, (1600,))) % 400])
edges, labels = (source.cuda(), target.cuda()), labels.cuda()
model = GAT().cuda()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
for _ in range(20):
    optimizer.zero_grad()
    F.cross_entropy(model(counts, *edges), labels).backward()
    optimizer.step()
with torch.no_grad():
    before = multiclass_accuracy(model.eval()(counts, *edges).argmax(1), labels, 4)
    logits = model.half()(counts.half(), *edges)
after = multiclass_accuracy(logits.argmax(1), labels, 4)
print(
    f"SYMPTOM {int(logits.isnan().any(1).sum())} of 400 nodes NaN, accuracy "
    f"{before:.3f} -> {after:.3f}"
)
