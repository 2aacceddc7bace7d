"""A Mistral model is fully fine-tuned on sums with accelerate, in the bfloat16 of its checkpoint.

At a learning rate of 1e-5 nearly every AdamW update is below half the spacing of the weight that it
is added to. The loss falls far more slowly than it should. Cure: load float32 weights and let
mixed precision do the casting.

After https://github.com/unslothai/unsloth/issues/1364
"""

import sys

import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, MistralConfig

EXPECT = {"cause": "lost_update", "where": ["optim/adam", "AdamW", "addcdiv"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
config = MistralConfig(
    vocab_size=32,
    hidden_size=96,
    intermediate_size=192,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    initializer_range=0.04,
    use_cache=False,
)
model = AutoModelForCausalLM.from_config(
    config, dtype=torch.float32 if fixed else torch.bfloat16
)  # culprit
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0.0)
accelerator = Accelerator(mixed_precision="bf16")
model, optimizer = accelerator.prepare(model, optimizer)
start = [p.detach().clone() for p in model.parameters()]
a, b = torch.randint(10, (2, 16))
plus, equals, end = (torch.full_like(a, token) for token in (10, 11, 12))
ids = torch.stack([a, plus, b, equals, (a + b) // 10, (a + b) % 10, end], 1).to(accelerator.device)
labels = ids.clone()
labels[:, :4] = -100
losses = []
for _ in range(40):
    loss = model(input_ids=ids, labels=labels).loss
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()  # culprit
    optimizer.zero_grad()
    losses.append(loss.item())
still = (
    torch.cat([(p == s).flatten() for p, s in zip(model.parameters(), start, strict=False)])
    .float()
    .mean()
)
print(f"SYMPTOM loss {losses[0]:.3f} -> {losses[-1]:.3f}, {still:.0%} of the weights never moved")
