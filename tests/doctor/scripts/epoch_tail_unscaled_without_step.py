"""An ELECTRA cross-encoder is fine-tuned in fp16 with four batches accumulated for each step.

An epoch has 18 batches. On its last one the loop unscales and clips, but steps only on multiples of
four, so the next epoch unscales the same gradients again and crashes. Cure: one condition for both.

After https://github.com/huggingface/transformers/issues/24849
"""

import sys

import torch
from transformers import ElectraConfig, ElectraForSequenceClassification

EXPECT = {"cause": "scaler_misuse", "where": ["unscale_"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
config = ElectraConfig(
    vocab_size=64,
    embedding_size=32,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    initializer_range=0.08,
)
model = ElectraForSequenceClassification(config).to("cuda")
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
scaler = torch.amp.GradScaler("cuda")
relevant = torch.randint(2, (18, 8))
pairs = torch.randint(2, 32, (18, 8, 16))
pairs[..., 6:] += 32 * relevant[..., None]
losses = []
for _ in range(5):
    for index, (tokens, labels) in enumerate(
        zip(pairs.to("cuda"), relevant.to("cuda"), strict=False), 1
    ):
        with torch.autocast("cuda", torch.float16):
            loss = model(tokens, labels=labels).loss
        scaler.scale(loss / 4).backward()
        losses.append(loss.item())
        full, last = index % 4 == 0, index == len(pairs)
        if full or last:  # culprit
            scaler.unscale_(optimizer)  # culprit
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if full or (fixed and last):  # culprit
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
print(f"SYMPTOM loss {losses[0]:.3f} -> {losses[-1]:.3f}")
