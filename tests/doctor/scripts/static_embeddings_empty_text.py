"""A static token-embedding model, stored in float16, indexes documents for cosine search.

A text with no known token pools to the zero vector, and the 1e-32 that guards the division by the
norm is zero in float16. Those documents become NaN and top every ranking.
Cure: normalise in float32.

After https://github.com/MinishLab/model2vec/pull/368
"""

import sys

import torch

EXPECT = {"cause": "underflow", "where": []}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
UNKNOWN = 0


class StaticEncoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(2000, 64, padding_idx=UNKNOWN)

    def forward(self, ids):
        known = (ids != UNKNOWN).sum(1, keepdim=True).clamp(min=1)
        pooled = self.table(ids).sum(1) / known
        vectors = pooled.float() if fixed else pooled  # culprit
        norm = vectors.norm(dim=1, keepdim=True) + 1e-32  # culprit
        return (vectors / norm).to(pooled.dtype)  # culprit


encoder = StaticEncoder().half().eval()
documents = torch.randint(1, 2000, (256, 24))
documents[torch.arange(24) >= torch.randint(12, 25, (256, 1))] = UNKNOWN
documents[[150, 203]] = UNKNOWN  # Only white space, and only emoji.
queries = documents[:64, :8]
with torch.no_grad():
    index = torch.cat([encoder(chunk) for chunk in documents.split(32)])
    best = (encoder(queries) @ index.T).topk(1).indices[:, 0]
recall = (best == torch.arange(64)).float().mean()
print(f"SYMPTOM {int(index.isnan().any(1).sum())} NaN documents, recall@1 {recall:.2f}")
