"""A SPLADE retriever is trained in float16 autocast with in-batch negatives and a FLOPS penalty.

It looks risky: padding set to -inf before the max, unnormalised dot products over the vocabulary,
a tiny penalty weight and mostly zero gradients. Nothing goes wrong, and it learns as in float32.

After https://github.com/naver/splade/issues/22
"""

import torch
import torch.nn.functional as F
from transformers import DistilBertConfig, DistilBertForMaskedLM

EXPECT = {"cause": "healthy", "where": []}

torch.manual_seed(0)
config = DistilBertConfig(
    vocab_size=300,
    dim=32,
    hidden_dim=64,
    n_layers=1,
    n_heads=2,
    max_position_embeddings=32,
    dropout=0.0,
    attention_dropout=0.0,
    initializer_range=0.1,
)
model = DistilBertForMaskedLM(config).to("cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scaler = torch.amp.GradScaler("cuda")


def terms(ids):
    logits = model(ids, attention_mask=ids > 0).logits
    return torch.log1p(logits.masked_fill((ids == 0)[..., None], -torch.inf).amax(1).relu())


topics = torch.randint(1, 300, (64, 20))
losses = []
for step in range(50):
    passages = topics[torch.randperm(64)[:16]] * (torch.arange(20) < torch.randint(10, 21, (16, 1)))
    passages = passages.to("cuda")
    with torch.autocast("cuda", dtype=torch.float16):
        query, passage = terms(passages[:, :6]), terms(passages)
        ranking = F.cross_entropy(query @ passage.T, torch.arange(16, device="cuda"))
        flops = 3e-4 * query.mean(0).pow(2).sum() + 1e-4 * passage.mean(0).pow(2).sum()
        loss = ranking + min(1, (step + 1) / 20) ** 2 * flops
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    losses.append(ranking.item())
print(
    f"SYMPTOM none: loss {losses[0]:.3f} -> {sum(losses[-10:]) / 10:.3f}, scale "
    f"{scaler.get_scale():g}"
)
