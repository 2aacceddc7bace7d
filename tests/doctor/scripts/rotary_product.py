"""A rotary embedding forms its angles with a matrix product, which autocast runs in bfloat16.

Positions above 256 merge, so neighbouring tokens get the same rotation. No NaN. Cure: a plain
product, which stays fp32.

After https://github.com/EleutherAI/gpt-neox/issues/1003
"""

import sys

import torch
from accelerate import Accelerator
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

EXPECT = {"cause": "lost_resolution", "where": ["rotary"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


class Rotary(nn.Module):
    def __init__(self, dim, base=50000):
        super().__init__()
        self.register_buffer("inv_freq", base ** -(torch.arange(0, dim, 2) / dim), persistent=False)

    def forward(self, x, position_ids):
        if fixed:
            angles = position_ids[..., None] * self.inv_freq
        else:
            angles = position_ids.float()[..., None] @ self.inv_freq[None]  # culprit
        angles = torch.cat([angles, angles], -1)
        self.last = angles.detach()
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=32,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=1,
        initializer_range=0.15,
    )
)
model.model.rotary_emb = rotary = Rotary(32)
accelerator = Accelerator(mixed_precision="bf16")
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=3e-3))
for _ in range(10):
    ids = torch.randint(32, (1, 384)).repeat_interleave(2, 1).cuda()
    accelerator.backward(model(input_ids=ids, labels=ids).loss)
    optimizer.step()
    optimizer.zero_grad()
print("SYMPTOM distinct rotations for 768 positions:", len(rotary.last[0].float().unique(dim=0)))
