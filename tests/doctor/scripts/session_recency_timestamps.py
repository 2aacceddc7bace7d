"""A recommender predicts whether a user returns to an item from the time since each earlier click.
It trains in Lightning's bf16-true with Kahan-compensated AdamW.

The loader keeps Unix times as floats, and Lightning casts every float in the batch to bfloat16,
whose steps there are 97 days. All ages become 0 and the model stays at chance. Cure: keep the
times as integers until they have been subtracted.

After https://github.com/RUCAIBox/RecBole/issues/1653
"""

import sys

import lightning as L
import optimi
import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"cause": "lost_resolution", "where": ["plugins/precision/half.py"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
losses, hits = [], []


class Recommender(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(50, 8)
        self.event = nn.Sequential(nn.Linear(9, 32), nn.GELU())
        self.score = nn.Linear(32, 1)

    def training_step(self, batch, _):
        items, clicked_at, now, label = batch
        age = now[:, None] - clicked_at  # culprit
        recency = (torch.log1p(age / 3600) - 2).to(self.dtype)
        events = self.event(torch.cat([self.items(items), recency[..., None]], dim=-1))
        logits = self.score(events.mean(1))[:, 0].float()
        loss = F.binary_cross_entropy_with_logits(logits, label.float())
        losses.append(loss.item())
        hits.append(((logits > 0) == label).float().mean().item())
        return loss

    def configure_optimizers(self):
        return optimi.AdamW(self.parameters(), lr=0.02, kahan_sum=True, foreach=False, triton=False)


n = 2560
label = torch.rand(n) < 0.5
now = 1_700_000_000 + torch.randint(14 * 86400, (n,))
clicked_at = now[:, None] - (torch.rand(n, 6) * torch.where(label, 4, 96)[:, None] * 3600).long()
if not fixed:
    clicked_at, now = clicked_at.float(), now.float()  # culprit
log = torch.utils.data.TensorDataset(torch.randint(50, (n, 6)), clicked_at, now, label)
trainer = L.Trainer(
    accelerator="cuda", devices=1, precision="bf16-true", max_epochs=1, barebones=True
)  # culprit
trainer.fit(Recommender(), torch.utils.data.DataLoader(log, batch_size=64))
print(f"SYMPTOM loss {losses[0]:.3f} -> {losses[-1]:.3f}, accuracy {sum(hits[-10:]) / 10:.2f}")
