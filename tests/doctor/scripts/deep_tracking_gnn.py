"""A deep interaction network labels detector hits as signal or noise, under float16 autocast.

Each of its twelve rounds adds the sum of some 40 messages to a node, and nothing is normalised
until the end. The states grow with every round and pass 65504, so the loss is NaN and every step is
skipped, while float32 trains. Cure: average the messages.

After https://github.com/pyg-team/pytorch_geometric/issues/1400
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"cause": "overflow", "where": ["rounds.", "index_add"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
HITS, DEGREE = 96, 40


class Round(nn.Module):
    def __init__(self):
        super().__init__()
        self.edge = nn.Linear(32, 16)
        self.node = nn.Linear(16, 16)

    def forward(self, h, source, target):
        messages = F.relu(self.edge(torch.cat([h[source], h[target]], dim=1)))
        total = torch.zeros_like(h).index_add(0, target, messages)  # culprit
        return h + self.node(total / DEGREE if fixed else total)  # culprit


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(3, 16)
        self.rounds = nn.ModuleList(Round() for _ in range(12))
        self.head = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 1))

    def forward(self, hits, source, target):
        h = self.embed(hits)
        for layer in self.rounds:
            h = layer(h, source, target)
        return self.head(h).squeeze(1)


model = Tracker().cuda()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
scaler = torch.amp.GradScaler("cuda", init_scale=1024)
target = torch.arange(HITS).repeat_interleave(DEGREE).cuda()
losses = []
for _ in range(25):
    hits = torch.randn(HITS, 3).cuda()
    source = torch.cdist(hits, hits).topk(DEGREE, largest=False).indices.flatten()
    with torch.autocast("cuda", dtype=torch.float16):
        logits = model(hits, source, target)
        loss = F.binary_cross_entropy_with_logits(logits, (hits[:, 2] > 0).float())
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    losses.append(loss.item())
print(f"SYMPTOM loss {losses[0]:.3f} -> {losses[-1]:.3f}, loss scale {scaler.get_scale():g}")
