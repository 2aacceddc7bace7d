"""DistilBERT is pretrained on masked tokens with Accelerate in bfloat16, one text to a batch.

Now and then a short text draws no mask at all. Its loss is a mean over no tokens, which is NaN in
any precision, and so is the epoch's loss. Cure: always mask at least one token.

After https://github.com/huggingface/transformers/issues/16711
"""

import sys

import torch
from accelerate import Accelerator
from transformers import DistilBertConfig, DistilBertForMaskedLM

EXPECT = {"cause": "not_precision", "where": ["mlm_loss_fct", "cross_entropy", "nll_loss"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
MASK = 1
texts = [2 + torch.randint(6, (int(n),)) for n in torch.randint(5, 20, (40,))]


def collate(examples):
    ids = torch.stack(examples)
    draw = torch.rand(ids.shape)
    chosen = draw < 0.15  # culprit
    if fixed:
        chosen |= draw == draw.min()
    return {"input_ids": ids.masked_fill(chosen, MASK), "labels": ids.masked_fill(~chosen, -100)}


accelerator = Accelerator(mixed_precision="bf16")
model = DistilBertForMaskedLM(
    DistilBertConfig(vocab_size=100, dim=32, n_layers=2, n_heads=2, hidden_dim=64)
)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
loader = torch.utils.data.DataLoader(texts, batch_size=1, collate_fn=collate)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
losses = []
for batch in loader:
    loss = model(**batch).loss  # culprit
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
bad = [step for step, value in enumerate(losses) if value != value]
print(f"SYMPTOM epoch loss {sum(losses) / len(losses):.3f}, NaN at steps {bad}")
