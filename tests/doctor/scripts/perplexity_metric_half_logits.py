"""A GPT-2 is trained with float16 autocast and validated with torchmetrics' Perplexity.

The metric is given the float16 logits and adds up a batch's log-probabilities in that type. A
validation batch has 24,000 tokens at about four nats each, so the perplexity is inf although the
loss is fine. Cure: hand the metric float32 logits.

After https://github.com/Lightning-AI/torchmetrics/issues/2224
"""

import sys

import torch
from torchmetrics.text import Perplexity
from transformers import GPT2Config, GPT2LMHeadModel

EXPECT = {"cause": "overflow", "where": ["perplexity.py"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
config = GPT2Config(
    vocab_size=128, n_positions=128, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
model = GPT2LMHeadModel(config).to("cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scaler = torch.amp.GradScaler("cuda")
metric = Perplexity().to("cuda")


def text(rows):
    return (torch.randint(1, 4, (rows, 128)).cumsum(1) % 128).to("cuda")


valid = text(192)
history = []
for step in range(1, 17):
    ids = text(4)
    with torch.autocast("cuda", dtype=torch.float16):
        loss = model.train()(ids, labels=ids).loss
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    if step % 8 == 0:
        with torch.no_grad(), torch.autocast("cuda", dtype=torch.float16):
            logits = model.eval()(valid).logits[:, :-1]
        if fixed:
            logits = logits.float()
        metric.update(logits, valid[:, 1:])  # culprit
        history.append(round(metric.compute().item(), 1))
        metric.reset()
print(f"SYMPTOM training loss {loss.item():.3f}, validation perplexities {history}")
