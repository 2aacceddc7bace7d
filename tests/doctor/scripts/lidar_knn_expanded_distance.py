"""An edge convolution labels lidar points as ground or bush from their nearest neighbours, under
bfloat16 autocast.

Squared distances come from |a|^2 - 2ab + |b|^2, as in the matrix form of cdist. The product is
rounded to bfloat16, whose step at 30 m from the sensor is far above the distance between
neighbours, so the wrong points are chosen. Cure: find the neighbours outside autocast.

After https://github.com/pytorch/pytorch/issues/136748
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"cause": "lost_resolution", "where": ["bmm"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


def knn(points, k):
    inner = points @ points.mT  # culprit
    squares = points.pow(2).sum(-1, keepdim=True)
    distances = squares - 2 * inner + squares.mT  # culprit
    return distances.topk(k, largest=False).indices


class EdgeConv(nn.Module):
    def __init__(self):
        super().__init__()
        self.edge = nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 32))
        self.head = nn.Linear(32, 2)

    def forward(self, points):
        with torch.autocast("cuda", dtype=torch.bfloat16, enabled=not fixed):  # culprit
            index = knn(points, 8)
        rows = torch.arange(len(points), device=points.device)[:, None, None]
        offsets = points[rows, index] - points[:, :, None]
        return self.head(self.edge(5 * offsets).amax(2))


def scan():
    labels = torch.randint(2, (4, 16, 1)).expand(4, 16, 16)
    spread = 0.1 * torch.stack([torch.ones(4, 16, 16)] * 2 + [0.05 + labels], -1)
    centres = torch.tensor([30.0, 20.0, -2.0]) + torch.tensor([6.0, 6.0, 1.5]) * torch.rand(
        4, 16, 1, 3
    )
    points = centres + spread * torch.randn(4, 16, 16, 3)
    return points.flatten(1, 2).cuda(), labels.flatten(1).cuda()


model = EdgeConv().cuda()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
history = []
for _ in range(50):
    points, labels = scan()
    with torch.autocast("cuda", dtype=torch.bfloat16):
        logits = model(points)
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    history.append((loss.item(), (logits.argmax(-1) == labels).float().mean().item()))
last, accuracy = torch.tensor(history[-10:]).mean(0)
print(f"SYMPTOM loss {history[0][0]:.3f} -> {last:.3f}, accuracy {accuracy:.3f}")
