"""A DeBERTa learns sentence classification through Accelerate with bf16 mixed precision.

Its float32 query bias promotes the queries, so the attention takes its mask value from float32's
range and writes it into bfloat16 scores, which crashes. Cure: train this model in float32.

After https://github.com/huggingface/transformers/issues/35332
"""

import sys

import torch
from accelerate import Accelerator
from transformers import DebertaConfig, DebertaForSequenceClassification

EXPECT = {
    "cause": "dtype_error or overflow",
    "where": ["attention.self", "masked_fill", "modeling_deberta.py"],
}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
accelerator = Accelerator(mixed_precision="no" if fixed else "bf16")  # culprit
config = DebertaConfig(
    vocab_size=100,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    max_position_embeddings=32,
    pooler_hidden_size=32,
)
model = DebertaForSequenceClassification(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
model, optimizer = accelerator.prepare(model, optimizer)
losses = []
for _ in range(24):
    labels = torch.randint(2, (16,))
    mask = (torch.arange(20) < torch.randint(8, 21, (16, 1))).long()
    ids = (torch.randint(4, 12, (16, 20)) + 40 * labels[:, None]) * mask
    ids, mask, labels = (t.to(accelerator.device) for t in (ids, mask, labels))
    loss = model(input_ids=ids, attention_mask=mask, labels=labels).loss
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()
    losses.append(loss.item())
print(f"SYMPTOM loss {losses[0]:.3f} -> {losses[-1]:.3f}")
