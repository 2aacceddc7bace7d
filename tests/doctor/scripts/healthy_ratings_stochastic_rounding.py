"""A rating model with bfloat16 embedding tables and no master copy is trained at a small rate.

Most updates are below half of bfloat16's spacing, but torchao's AdamW rounds them stochastically,
so the error falls as it does in float32.

After https://github.com/pytorch/ao/pull/1124
"""

import torch
import torch.nn.functional as F
from torch import nn
from torchao.optim import _AdamW

EXPECT = {"cause": "healthy", "where": []}

torch.manual_seed(0)
torch.compiler.set_stance("force_eager")


class Ratings(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(64, 32), nn.Embedding(48, 32)

    def forward(self, user, item):
        return (self.users(user).float() * self.items(item).float()).sum(1) / 32**0.5


truth = (torch.randn(64, 3) @ torch.randn(3, 48) / 3).cuda()
pairs = torch.randint(64 * 48, (150, 512)).cuda()
model = Ratings().to("cuda", torch.bfloat16)
optimizer = _AdamW(model.parameters(), lr=1.5e-3, weight_decay=0, bf16_stochastic_round=True)
losses = []
for batch in pairs:
    user, item = batch // 48, batch % 48
    loss = F.mse_loss(model(user, item), truth[user, item])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"SYMPTOM none: loss {sum(losses[:10]) / 10:.3f} -> {sum(losses[-10:]) / 10:.3f}")
