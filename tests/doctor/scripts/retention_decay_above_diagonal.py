"""A small RetNet language model is trained in bfloat16 autocast on texts of growing length.

The decay gamma ** distance is computed for all pairs and then multiplied by the causal mask. Above
the diagonal the distance is negative, and from about 670 tokens on the fastest head's decay is inf
in float32 as well, so the mask makes it NaN. Cure: clamp the distance at zero first.

After https://github.com/AI-Hypercomputer/accelerator-agents/pull/67
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"cause": "not_precision", "where": ["retention"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


class Retention(nn.Module):
    def __init__(self, width=32, heads=2):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.register_buffer("log_gamma", torch.log(1 - 2.0 ** (-3 - torch.arange(heads))))

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, len(self.log_gamma), -1)).permute(2, 0, 3, 1, 4)
        position = torch.arange(x.shape[1], device=x.device)
        distance = position[:, None] - position
        causal = distance >= 0
        if fixed:
            distance = distance.clamp(min=0)
        decay = torch.exp(self.log_gamma[:, None, None] * distance) * causal  # culprit
        mixed = (q @ k.mT * q.shape[-1] ** -0.5 * decay) @ v
        return x + self.out(F.layer_norm(mixed, mixed.shape[-1:]).transpose(1, 2).flatten(2))


model = nn.Sequential()
model.add_module("embedding", nn.Embedding(50, 32))
model.add_module("retention", Retention())
model.add_module("head", nn.Linear(32, 50))
model.to("cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
losses = []
for length in [128] * 6 + [384] * 6 + [768] * 4:
    ids = (torch.randint(1, 3, (2, length + 1)).cumsum(1) % 50).to("cuda")
    with torch.autocast("cuda", dtype=torch.bfloat16):
        loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(
    f"SYMPTOM loss {losses[0]:.3f}, at 384 tokens {losses[11]:.3f}, at 768 tokens {losses[-1]:.3f}"
)
