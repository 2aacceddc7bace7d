"""A two-tower recommender is trained in float32 and then served in float16.

A new user has no history, so the bag of items is a zero vector. F.normalize guards against that
with an eps of 1e-12, which is zero in float16: all of that user's scores are NaN, and the
popularity prior never gets to rank anything. Cure: an eps that float16 can hold.

After https://github.com/pytorch/pytorch/issues/32137
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

EXPECT = {"cause": "underflow", "where": ["normalize"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
ITEMS = 81
EPS = 1e-4 if fixed else 1e-12  # culprit


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.history = nn.EmbeddingBag(ITEMS, 16, mode="mean", padding_idx=0)
        self.items = nn.Embedding(ITEMS, 16)
        self.popularity = nn.Parameter(torch.zeros(ITEMS))

    def forward(self, clicks):
        users = F.normalize(self.history(clicks), dim=-1, eps=EPS)  # culprit
        return 5 * users @ F.normalize(self.items.weight, dim=-1).T + self.popularity


def sessions(count, new_share):
    genre = torch.randint(8, (count, 1))
    clicks = 1 + 10 * genre + torch.randint(10, (count, 7))
    new = torch.rand(count) < new_share
    clicks[new, :6] = 0
    clicks[new, 6] = 41 + torch.randint(5, (int(new.sum()),))  # The front page.
    return clicks[:, :6].cuda(), clicks[:, 6].cuda()


model = Towers().cuda()
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
for _ in range(20):
    clicks, following = sessions(256, 0.15)
    loss = F.cross_entropy(model(clicks), following)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

model.half().eval()
recall = MulticlassAccuracy(ITEMS, top_k=10, average="micro").cuda()
broken = 0
with torch.no_grad():
    for _ in range(4):
        clicks, following = sessions(128, 0.15)
        scores = model(clicks)
        broken += int(scores.isnan().any(1).sum())
        recall.update(scores.float(), following)
print(f"SYMPTOM {broken} of 512 users have NaN scores, recall at 10 {recall.compute():.3f}")
