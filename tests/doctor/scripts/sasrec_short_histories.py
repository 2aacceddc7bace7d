"""A SASRec recommender trains under float16 autocast on histories padded on the left.

With both the causal mask and the key padding mask, a padded position has no key to attend to.
Its softmax is NaN. The loss ignores it but the gradients do not, and the scaler skips every
step. It is NaN in float32 too. Cure: let each position always see itself.

After https://github.com/pytorch/pytorch/issues/41508
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"cause": "not_precision", "where": ["attention", "softmax"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
ITEMS, LENGTH, HEADS = 60, 10, 2


class SASRec(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.positions = (
            nn.Embedding(ITEMS + 1, 32, padding_idx=0),
            nn.Embedding(LENGTH, 32),
        )
        self.norm = nn.LayerNorm(32, eps=1e-8)
        self.attention = nn.MultiheadAttention(32, HEADS, batch_first=True)
        self.mlp = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32))
        self.head = nn.Linear(32, ITEMS + 1)

    def forward(self, history):
        x = self.items(history) + self.positions.weight
        future = torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=x.device).triu(1)
        masks = {"attn_mask": future, "key_padding_mask": history == 0}  # culprit
        if fixed:
            others = ~torch.eye(LENGTH, dtype=torch.bool, device=x.device)
            masks = {
                "attn_mask": ((future | (history == 0)[:, None]) & others).repeat_interleave(
                    HEADS, 0
                )
            }
        x = x + self.attention(self.norm(x), x, x, **masks)[0]  # culprit
        return self.head(x + self.mlp(x))


model = SASRec().cuda()
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, betas=(0.9, 0.98))
scaler = torch.amp.GradScaler("cuda")
losses = []
for _ in range(24):
    clicks = (
        torch.randint(ITEMS, (32, 1)) + torch.randint(1, 3, (32, LENGTH + 1)).cumsum(1)
    ) % ITEMS + 1
    real = torch.arange(LENGTH) >= torch.randint(7, (32, 1))
    history, following = (clicks[:, :-1] * real).cuda(), (clicks[:, 1:] * real).cuda()
    with torch.autocast("cuda", dtype=torch.float16):
        logits = model(history)
        loss = F.cross_entropy(logits.flatten(0, 1), following.flatten(), ignore_index=0)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    losses.append(loss.item())
print(f"SYMPTOM loss {losses[0]:.3f} -> {losses[-1]:.3f}, scale {scaler.get_scale():g}")
