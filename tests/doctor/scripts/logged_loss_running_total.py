"""A bfloat16 byte-level language model is trained with gradient accumulation and a
Kahan-compensated optimizer, and logs the growth of a running total of its losses.

The total is bfloat16 too. Once it reaches 1024, a loss of about 3 no longer changes it, and the
logged loss drops to zero. Cure: keep the total in float32.

After https://github.com/huggingface/transformers/pull/8561
"""

import sys

import optimi
import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"cause": "lost_update", "where": []}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
model = nn.Sequential(
    nn.Embedding(256, 16), nn.Flatten(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 256)
).to("cuda", torch.bfloat16)
optimizer = optimi.AdamW(model.parameters(), lr=1e-2, kahan_sum=True)
text = (97 + torch.randint(26, (24, 16, 32, 5))).to("cuda")
total = torch.zeros((), device="cuda", dtype=torch.float32 if fixed else torch.bfloat16)  # culprit
before, logged = 0.0, []
for step, micro_batches in enumerate(text, 1):
    for windows in micro_batches:
        loss = F.cross_entropy(model(windows[:, :4]), windows[:, 4])
        (loss / len(micro_batches)).backward()
        total += loss.detach()  # culprit
    optimizer.step()
    optimizer.zero_grad()
    if step % 4 == 0:
        logged.append(round((total.item() - before) / (4 * len(micro_batches)), 2))
        before = total.item()
print(f"SYMPTOM logged losses {logged}, last batch's loss {loss.item():.2f}")
