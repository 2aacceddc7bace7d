"""An MPNet sentence encoder is trained with the CoSENT loss under bfloat16 autocast.

Pairs that must not be compared have 1e12 subtracted, which wipes out their scores and underflows in
the log-sum-exp. That is the intent, and it trains as in float32. Nothing needs a cure.

After https://github.com/huggingface/sentence-transformers/pull/2454
"""

import torch
import torch.nn.functional as F
from transformers import MPNetConfig, MPNetModel

EXPECT = {"cause": "healthy", "where": []}

torch.manual_seed(0)
config = MPNetConfig(
    vocab_size=42,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    hidden_dropout_prob=0.0,
    attention_probs_dropout_prob=0.0,
)
model = MPNetModel(config, add_pooling_layer=False).to("cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)


def cosent(first, second, grade):
    scores = 20 * F.cosine_similarity(first, second)
    gaps = scores[:, None] - scores[None, :]
    ordered = (grade[:, None] < grade[None, :]).float()
    gaps = gaps - (1 - ordered) * 1e12
    return torch.cat([gaps.new_zeros(1), gaps.flatten()]).logsumexp(0)


losses = []
for _ in range(30):
    topic = torch.randint(4, (16, 1))
    grade = torch.randint(3, (16,))
    other = torch.where(
        torch.arange(10) < 5 * grade[:, None], topic, (topic + torch.randint(1, 4, (16, 1))) % 4
    )
    ids = 2 + 10 * torch.cat([topic.expand(-1, 10), other]) + torch.randint(10, (32, 10))
    with torch.autocast("cuda", dtype=torch.bfloat16):
        first, second = model(ids.to("cuda")).last_hidden_state.mean(1).chunk(2)
        loss = cosent(first, second, grade.to("cuda"))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"SYMPTOM none: loss {losses[0]:.3f} -> {sum(losses[-5:]) / 5:.3f}")
