"""A BERT reader learns to point at the answer among the candidate tokens of several retrieved
passages, under float16 autocast. Later, some passages have no candidate at all.

The masked log-softmax adds log(mask + 1e-45), so that an empty row stays finite. In the logits'
half type 1e-45 is zero: the row is all -inf, and the gradients are NaN although the row is left out
of the loss. All those steps are skipped and the scale collapses. Cure: do the masking in float32.

After https://github.com/allenai/allennlp/pull/893
"""

import sys

import torch
from transformers import BertConfig, BertForTokenClassification

EXPECT = {"cause": "underflow", "where": []}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


def masked_log_softmax(logits, mask):
    mask = mask.to(torch.float32 if fixed else logits.dtype)  # culprit
    logits = logits + (mask + 1e-45).log()  # culprit
    return logits.log_softmax(-1)


config = BertConfig(
    vocab_size=80,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    max_position_embeddings=32,
    num_labels=1,
)
model = BertForTokenClassification(config).to("cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
scaler = torch.amp.GradScaler("cuda", init_scale=4096)
rows = torch.arange(12)
losses = []
for step in range(30):
    ids = torch.randint(5, 80, (12, 24))
    answer = torch.randint(24, (12,))
    ids[rows, answer] = torch.randint(1, 5, (12,))
    candidates = torch.rand(12, 24) < 0.6
    candidates[rows, answer] = True
    if step >= 3:
        candidates[-1] = False
    ids, answer, candidates = ids.to("cuda"), answer.to("cuda"), candidates.to("cuda")
    with torch.autocast("cuda", dtype=torch.float16):
        logp = masked_log_softmax(model(ids).logits.squeeze(-1), candidates)
        loss = -logp.gather(1, answer[:, None])[candidates.any(1)].mean()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    losses.append(loss.item())
print(f"SYMPTOM loss {losses[0]:.3f} -> {losses[-1]:.3f}, loss scale {scaler.get_scale():g}")
