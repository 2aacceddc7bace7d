"""A graph autoencoder learns link prediction wholly in float16, with SGD.

The loss takes log(1 - p + 1e-15) of sampled non-edges. The guard is zero in float16, so the first
confident non-edge makes the loss infinite and the weights NaN. Cure: take the loss from logits.

After https://github.com/pyg-team/pytorch_geometric/pull/2106
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.functional.classification import binary_auroc

EXPECT = {"cause": "underflow or lost_resolution", "where": ["sigmoid"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
EPS = 1e-15  # culprit
N = 240
group = torch.randint(6, (N,))
linked = (torch.rand(N, N) < torch.where(group[:, None] == group, 0.25, 0.004)).triu(1)
edges = linked.nonzero().T.cuda()
adjacency = (linked | linked.T).float() + torch.eye(N)
root = adjacency.sum(1).rsqrt()
adjacency = (root[:, None] * adjacency * root).cuda().half()
features = (3 * F.one_hot(group, 24) + torch.randn(N, 24)).cuda().half()


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Linear(24, 32), nn.Linear(32, 16)

    def forward(self, x):
        return adjacency @ self.conv2((adjacency @ self.conv1(x)).relu())


def reconstruction(positive, negative):
    if fixed:
        return F.softplus(-positive.float()).mean() + F.softplus(negative.float()).mean()
    p, q = positive.sigmoid(), negative.sigmoid()  # culprit
    return -torch.log(p + EPS).mean() - torch.log(1 - q + EPS).mean()  # culprit


model = Encoder()
for layer in model.children():
    nn.init.xavier_uniform_(layer.weight, gain=1.4)
model.cuda().half()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
losses = []
for _step in range(20):
    z = model(features)
    others = torch.randint(N, edges.shape).cuda()
    positive, negative = ((z[a] * z[b]).sum(1) for a, b in (edges, others))
    loss = reconstruction(positive, negative)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
scores = torch.cat([positive, negative]).detach().float()
auc = binary_auroc(
    scores, torch.cat([torch.ones_like(positive), torch.zeros_like(negative)]).long()
)
print(f"SYMPTOM loss {losses[0]:.3f} -> {losses[-1]:.3f}, AUC {auc:.3f}")
