"""A graph collaborative filter is trained with the BPR loss under Lightning's bf16-mixed
precision.

Popular items sum many neighbours, so some wrong pairs are scored about 90 or more apart. Their
sigmoid is zero in float32 too, its log is infinite, and the embeddings turn NaN. Cure: write
the loss as a softplus.

After https://github.com/xiangwang1223/neural_graph_collaborative_filtering/issues/17
"""

import sys

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"cause": "not_precision", "where": ["sigmoid", "aten.log", "aten::log"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
USERS, ITEMS = 200, 100
taste = torch.arange(USERS)[:, None] % 4 == torch.arange(ITEMS) % 4
clicked = (torch.rand(USERS, ITEMS) < 0.6 * taste).float()
losses = []


class Filter(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(USERS, 64)
        self.items = nn.Embedding(ITEMS, 64)
        self.register_buffer("graph", clicked)

    def training_step(self, pairs):
        user, liked = pairs.T
        other = torch.randint_like(liked, ITEMS)
        users = self.users.weight + self.graph @ self.items.weight / 4
        items = self.items.weight + self.graph.T @ self.users.weight / 2
        margin = (users[user] * (items[liked] - items[other])).sum(1)
        loss = F.softplus(-margin) if fixed else -torch.log(torch.sigmoid(margin))  # culprit
        losses.append(loss.mean().item())
        return loss.mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.03)


trainer = L.Trainer(
    accelerator="cpu",
    precision="bf16-mixed",
    max_steps=40,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(Filter(), torch.utils.data.DataLoader(clicked.nonzero(), batch_size=256, shuffle=True))
print(f"SYMPTOM loss {losses[0]:.3f} -> {losses[-1]:.3f}")
