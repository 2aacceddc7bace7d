"""A click model attends over padded user histories, with Accelerate in fp16.

Padding is masked with -inf, most embedding rows get a zero gradient, and the scaler starts too
high and skips its first steps. Every history has an item and the weights are float32, so it ends
where float32 does.

After https://github.com/pmixer/SASRec.pytorch/issues/27
"""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import GradScalerKwargs
from torch import nn

EXPECT = {"cause": "healthy", "where": []}

torch.manual_seed(0)


class ClickModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.genres = nn.Embedding(5001, 16, padding_idx=0), nn.Embedding(5, 16)
        nn.init.normal_(self.items.weight[1:], std=1e-4)
        self.attend = nn.Sequential(nn.Linear(48, 32), nn.PReLU(), nn.Linear(32, 1))
        self.head = nn.Sequential(nn.Linear(48, 32), nn.PReLU(), nn.Linear(32, 1))

    def forward(self, history, candidate):
        keys = self.items(history) + self.genres(history % 5)
        query = self.items(candidate) + self.genres(candidate % 5)
        wide = query[:, None].expand_as(keys)
        scores = self.attend(torch.cat([keys, wide, keys * wide], -1))[..., 0]
        weights = scores.masked_fill(history == 0, float("-inf")).softmax(-1)
        taste = (weights[..., None] * keys).sum(1)
        return self.head(torch.cat([taste, query, taste * query], -1))[:, 0]


accelerator = Accelerator(
    mixed_precision="fp16", kwargs_handlers=[GradScalerKwargs(init_scale=2.0**21)]
)
model = ClickModel()
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=5e-3))
losses, skipped = [], 0
for _ in range(100):
    genre = torch.randint(1, 6, (128, 1))
    history = (5 * torch.randint(1000, (128, 12)) + genre) * (
        torch.arange(12) <= torch.randint(12, (128, 1))
    )
    candidate = torch.randint(1, 5001, (128,))
    clicked = torch.bernoulli(0.05 + 0.8 * (candidate % 5 == genre[:, 0] % 5))
    history, candidate, clicked = (t.to(accelerator.device) for t in (history, candidate, clicked))
    loss = F.binary_cross_entropy_with_logits(model(history, candidate), clicked)
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    skipped += accelerator.optimizer_step_was_skipped
    losses.append(loss.item())
print(
    f"SYMPTOM none: loss {losses[0]:.3f} -> {sum(losses[-20:]) / 20:.3f}, {skipped} steps skipped"
)
