"""A dense graph attention network classifies nodes with Accelerate's fp16 mode.

Nine scores in ten are masked with -inf, and some nodes have no neighbours. Every node keeps its
self loop, so no row is empty and it trains as in float32. Nothing needs a cure.

After https://github.com/danielegrattarola/keras-gat/issues/23
"""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn

EXPECT = {"cause": "healthy", "where": []}

torch.manual_seed(0)
NODES = 160
labels = torch.randint(4, (NODES,))
features = F.one_hot(labels, 16) + 0.7 * torch.randn(NODES, 16)
edges = torch.rand(NODES, NODES) < torch.where(labels[:, None] == labels, 0.25, 0.02)
edges[:8] = False
edges |= torch.eye(NODES, dtype=torch.bool)


class Attention(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.project = nn.Linear(inputs, outputs)
        self.score = nn.Linear(outputs, 2, bias=False)

    def forward(self, x, edges):
        h = self.project(x)
        own, other = self.score(h).unbind(1)
        scores = F.leaky_relu(own[:, None] + other, 0.2).masked_fill(~edges, float("-inf"))
        return scores.softmax(1) @ h


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = Attention(16, 16)
        self.output = Attention(16, 4)

    def forward(self, x, edges):
        return self.output(F.elu(self.hidden(x, edges)), edges)


accelerator = Accelerator(mixed_precision="fp16")
model = Network()
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.02))
features, edges, labels = (t.to(accelerator.device) for t in (features, edges, labels))
losses = []
for _ in range(30):
    logits = model(features, edges)
    loss = F.cross_entropy(logits[:100], labels[:100])
    optimizer.zero_grad()
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    losses.append(loss.item())
accuracy = (logits.argmax(1) == labels)[100:].float().mean()
print(f"SYMPTOM none: loss {losses[0]:.3f} -> {losses[-1]:.3f}, held-out accuracy {accuracy:.3f}")
