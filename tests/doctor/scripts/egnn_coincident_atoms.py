"""An EGNN moves atoms to their relaxed places, in bf16 with Accelerate. In some molecules the
unresolved atoms all start at the origin.

Their squared distance is exactly 0, and the root's slope there is infinite. The loss is finite but
the gradients are NaN, and then the weights. It is the same in float32. Cure: add a small constant
under the root.

After https://github.com/dmlc/dgl/issues/7271
"""

import sys

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn

EXPECT = {"cause": "not_precision", "where": ["sqrt", "Sqrt"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
source, target = (~torch.eye(6, dtype=torch.bool)).nonzero().T


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.edge = nn.Sequential(nn.Linear(33, 16), nn.SiLU(), nn.Linear(16, 16), nn.SiLU())
        self.node = nn.Linear(32, 16)
        self.pull = nn.Linear(16, 1)

    def forward(self, h, x):
        offset = x[:, target] - x[:, source]
        radial = offset.square().sum(-1, keepdim=True)
        direction = offset / ((radial + 1e-4 if fixed else radial).sqrt() + 1e-30)  # culprit
        message = self.edge(torch.cat([h[:, target], h[:, source], radial], -1))
        x = x + gather(direction * self.pull(message))
        return h + self.node(torch.cat([h, gather(message)], -1)), x


def gather(edges):
    return edges.new_zeros(len(edges), 6, edges.shape[-1]).index_add(1, target, edges) / 5


class EGNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(4, 16)
        self.layers = nn.ModuleList(Layer() for _ in range(3))

    def forward(self, elements, x):
        h = self.embed(elements)
        for layer in self.layers:
            h, x = layer(h, x)
        return x


accelerator = Accelerator(mixed_precision="bf16")
source, target = source.to(accelerator.device), target.to(accelerator.device)
model = EGNN()
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=5e-3))
losses = []
for step in range(24):
    elements = torch.randint(1, 4, (16, 6), device=accelerator.device)
    start = torch.randn(16, 6, 3, device=accelerator.device)
    if step % 8 == 7:  # Two hydrogens without coordinates in the file.
        elements[0, 4:], start[0, 4:] = 0, 0
    relaxed = 0.6 * start + 0.4 * start.mean(1, keepdim=True)
    loss = F.mse_loss(model(elements, start), relaxed)
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()
    losses.append(loss.item())
print(f"SYMPTOM loss {losses[0]:.4f} -> {losses[7]:.4f} -> {losses[-1]:.4f}")
