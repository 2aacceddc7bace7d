"""A BERT retriever is trained in fp16 with a gradient cache: a pass without gradients, a loss on
the embeddings at temperature 0.02, then a second pass chunk by chunk.

It looks risky: scaled gradients are carried by hand, each text's own score is -inf, and the
scaler backs off once. Each pass has its own autocast region, and it trains as in float32.

After https://github.com/luyug/GradCache/issues/17
"""

import torch
import torch.nn.functional as F
from transformers import BertConfig, BertModel

EXPECT = {"cause": "healthy", "where": []}

AMP = True
torch.manual_seed(0)
config = BertConfig(
    vocab_size=130,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    hidden_dropout_prob=0.0,
    attention_probs_dropout_prob=0.0,
)
model = BertModel(config, add_pooling_layer=False).to("cuda")
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
scaler = torch.amp.GradScaler("cuda", enabled=AMP)


def encode(tokens):
    mask = tokens != 0
    with torch.autocast("cuda", torch.float16, enabled=AMP):
        hidden = model(tokens, attention_mask=mask).last_hidden_state
    return F.normalize((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True), dim=-1)


partner = torch.arange(32).roll(16).to("cuda")
losses = []
for _ in range(40):
    texts = 2 + 8 * torch.arange(16).repeat(2)[:, None] + torch.randint(8, (32, 12))
    texts = (texts * (torch.arange(12) < torch.randint(5, 13, (32, 1)))).to("cuda")
    with torch.no_grad():
        vectors = torch.cat([encode(chunk) for chunk in texts.split(16)])
    vectors.requires_grad_()
    with torch.autocast("cuda", torch.float16, enabled=AMP):
        scores = vectors @ vectors.T / 0.02
        scores = scores.masked_fill(torch.eye(32, dtype=torch.bool, device="cuda"), -torch.inf)
        loss = F.cross_entropy(scores, partner)
    scaler.scale(loss).backward()
    for chunk, gradient in zip(texts.split(16), vectors.grad.split(16), strict=False):
        encode(chunk).backward(gradient)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    losses.append(loss.item())
print(
    f"SYMPTOM none: loss {losses[0]:.3f} -> {sum(losses[-5:]) / 5:.3f}, scale "
    f"{scaler.get_scale():g}"
)
