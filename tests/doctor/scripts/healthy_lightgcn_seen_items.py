"""LightGCN trains with the BPR loss under fp16 autocast and is scored by recall at 10.

Items without clicks have an infinite inverse degree, which is zeroed; the sparse products run
outside autocast; seen items get a score of -inf. Nothing goes wrong and no cure is needed: recall
is as in float32.

After https://github.com/Lightning-AI/pytorch-lightning/issues/5282
"""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"cause": "healthy", "where": []}

torch.manual_seed(0)
USERS, ITEMS = 120, 100
likes = torch.randint(5, (USERS, 1)) == torch.arange(ITEMS) % 5
likes[:, -4:] = False  # New in the catalogue.
seen = (likes & (torch.rand(USERS, ITEMS) < 0.5)).to("cuda")
held_out = likes.to("cuda") & ~seen
users, items = seen.nonzero().T
edges = torch.stack([torch.cat([users, items + USERS]), torch.cat([items + USERS, users])])
factor = torch.bincount(edges[0], minlength=USERS + ITEMS).float().pow(-0.5)
factor = factor.masked_fill(factor.isinf(), 0)
graph = torch.sparse_coo_tensor(
    edges, factor[edges].prod(0), (USERS + ITEMS,) * 2, check_invariants=True
).coalesce()


class LightGCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(USERS + ITEMS, 16)
        nn.init.normal_(self.table.weight, std=0.1)

    def forward(self):
        layers = [self.table.weight]
        with torch.autocast("cuda", enabled=False):
            for _ in range(2):
                layers.append(torch.sparse.mm(graph, layers[-1]))
        user, item = torch.stack(layers).mean(0).split([USERS, ITEMS])
        return user @ item.T


model = LightGCN().to("cuda")
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
scaler = torch.amp.GradScaler("cuda")
losses = []
for _ in range(40):
    negatives = torch.randint(ITEMS, items.shape, device="cuda")
    with torch.autocast("cuda", dtype=torch.float16):
        scores = model()
        loss = F.softplus(scores[users, negatives] - scores[users, items]).mean()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    losses.append(loss.item())
with torch.no_grad(), torch.autocast("cuda", dtype=torch.float16):
    top = model().masked_fill(seen, float("-inf")).topk(10).indices
recall = held_out.gather(1, top).sum() / held_out.sum()
print(f"SYMPTOM none: loss {losses[0]:.3f} -> {losses[-1]:.3f}, recall at 10 {recall:.3f}")
