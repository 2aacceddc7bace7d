"""An attention layer with rotary positions learns to copy the previous token, in Fabric's
"bf16-true" with Kahan summation.

The table of angles is rebuilt for sequences longer than the one it was made for, counting positions
in the type of the frequency buffer, now bfloat16. Past 256, neighbours share one position and
cannot be told apart. Cure: count the positions and form the angles in float32.

After https://github.com/huggingface/transformers/issues/25681
"""

import sys

import lightning as L
import optimi
import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"cause": "lost_resolution", "where": ["rotary"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


class Rotary(nn.Module):
    def __init__(self, dim, length):
        super().__init__()
        self.register_buffer("inv_freq", 100 ** -(torch.arange(0, dim, 2) / dim))
        self.build(length)

    def build(self, length):
        dtype = torch.float32 if fixed else self.inv_freq.dtype  # culprit
        positions = torch.arange(length, device=self.inv_freq.device).to(dtype)  # culprit
        angles = torch.outer(positions, self.inv_freq.to(dtype)).repeat(1, 2)  # culprit
        self.register_buffer("cos", angles.cos().to(self.inv_freq.dtype), persistent=False)
        self.register_buffer("sin", angles.sin().to(self.inv_freq.dtype), persistent=False)

    def forward(self, x):
        if x.shape[-2] > len(self.cos):
            self.build(x.shape[-2])
        a, b = x.chunk(2, -1)
        return x * self.cos[: x.shape[-2]] + torch.cat([-b, a], -1) * self.sin[: x.shape[-2]]


class Copier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(16, 32), nn.Linear(32, 96), nn.Linear(32, 16)
        nn.init.ones_(self.qkv.bias[:64])  # Attention starts out local.
        self.rotary = Rotary(32, 128)

    def forward(self, ids):
        q, k, v = self.qkv(self.embed(ids))[:, None].chunk(3, -1)
        mixed = F.scaled_dot_product_attention(self.rotary(q), self.rotary(k), v, is_causal=True)
        return self.head(mixed[:, 0])


fabric = L.Fabric(accelerator="cuda", devices=1, precision="bf16-true")
model = fabric.setup_module(Copier())
optimizer = optimi.AdamW(model.parameters(), lr=3e-2, kahan_sum=True, triton=False)
for _ in range(60):
    ids = torch.randint(16, (1, 768), device=fabric.device)
    logits = model(ids)[:, 1:].float()
    loss = F.cross_entropy(logits.transpose(1, 2), ids[:, :-1])
    fabric.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
right = (logits.argmax(-1) == ids[:, :-1]).float()
print(
    f"SYMPTOM loss {loss.item():.3f}, accuracy {right[:, :255].mean():.2f} before position 256, "
    f"{right[:, 512:].mean():.2f} after 512"
)
