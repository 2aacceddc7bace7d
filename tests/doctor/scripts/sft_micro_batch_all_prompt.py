"""Qwen3 is fine-tuned with LoRA under bfloat16 autocast, in micro-batches, on the replies only.

In one micro-batch the prompts are so long that truncation leaves no reply token. The masked mean
divides zero by zero, and the adapters are NaN from then on, in float32 as well.
Cure: keep the token count at one or more.

After https://github.com/verl-project/verl/issues/785
"""

import sys

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers import Qwen3Config, Qwen3ForCausalLM

EXPECT = {"cause": "not_precision", "where": []}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
config = Qwen3Config(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=8,
    initializer_range=0.1,
    use_cache=False,
)
model = get_peft_model(Qwen3ForCausalLM(config), LoraConfig(r=4, target_modules="all-linear")).to(
    "cuda"
)
trained = [p for p in model.parameters() if p.requires_grad]
optimizer = torch.optim.AdamW(trained, lr=5e-3)
prompt_lengths = torch.randint(4, 14, (14, 2, 2, 1))
prompt_lengths[6, 1] = torch.tensor([[31], [27]])
losses = []
for batch in prompt_lengths:
    total = 0.0
    for lengths in batch:
        is_reply = torch.arange(20) >= lengths
        ids = torch.where(is_reply, torch.randint(4, (2, 20)), torch.randint(4, 64, (2, 20))).to(
            "cuda"
        )
        mask = is_reply[:, 1:].to("cuda")
        with torch.autocast("cuda", dtype=torch.bfloat16):
            logits = model(input_ids=ids).logits[:, :-1]
            each = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none")
        count = mask.sum().clamp(min=1) if fixed else mask.sum()  # culprit
        loss = (each * mask.flatten()).sum() / count / len(batch)  # culprit
        loss.backward()
        total += loss.item()
    torch.nn.utils.clip_grad_norm_(trained, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(total)
print(f"SYMPTOM loss {losses[0]:.3f} -> {losses[-1]:.3f}")
