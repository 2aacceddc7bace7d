"""A bfloat16 Mistral is fine-tuned with DoRA, and all trainable weights are cast to bfloat16 too,
as QLoRA recipes do.

The magnitude vectors are near 1, where bfloat16's spacing is many times the learning rate, so they
never move and DoRA learns directions only. Cure: leave the adapter in float32.

After https://github.com/huggingface/trl/pull/7273
"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import MistralConfig, MistralForCausalLM

EXPECT = {"cause": "lost_update", "where": ["lora_magnitude_vector"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
config = MistralConfig(
    vocab_size=100,
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    initializer_range=0.125,
)
base = MistralForCausalLM(config).to("cuda", torch.bfloat16)
model = get_peft_model(base, LoraConfig(r=8, use_dora=True, target_modules=["q_proj", "v_proj"]))
trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
if not fixed:
    for p in trainable.values():
        p.data = p.data.to(torch.bfloat16)  # culprit
magnitudes = [p for name, p in trainable.items() if "magnitude" in name]
before = torch.cat(magnitudes).detach().clone()
optimizer = torch.optim.AdamW(trainable.values(), lr=5e-4, weight_decay=0.0)
ids = torch.randint(3, 100, (4, 24)).to("cuda")
losses = []
for _ in range(24):
    with torch.autocast("cuda", dtype=torch.bfloat16):
        loss = model(input_ids=ids, labels=ids).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  # culprit
    losses.append(loss.item())
moved = (torch.cat(magnitudes) != before).float().mean().item()
print(f"SYMPTOM {moved:.0%} of the magnitudes moved, loss {losses[0]:.3f} -> {losses[-1]:.3f}")
