"""LoRA on a Phi with eager attention, in which one layer has queries and keys in the hundreds.

The product of queries and keys passes 65504 before it is scaled, and the softmax gives NaN.
Cure: fused attention, which keeps the scores in fp32.

After https://github.com/huggingface/transformers/pull/28163
"""

import sys

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from transformers import PhiConfig, PhiForCausalLM

EXPECT = {"cause": "overflow", "where": ["layers.1.self_attn"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
config = PhiConfig(
    vocab_size=64,
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    attn_implementation="sdpa" if fixed else "eager",
)
model = PhiForCausalLM(config)
with (
    torch.no_grad()
):  # Stands for the checkpoint: a few channels outside the rotary part carry a large constant.
    attention = model.model.layers[1].self_attn
    attention.q_proj.bias[28:32] = 140
    attention.k_proj.bias[28:32] = 140
    attention.q_proj.weight[28:32] = attention.k_proj.weight[28:32] = 0
model = get_peft_model(
    model, LoraConfig(r=8, target_modules=["fc1", "fc2", "lm_head"], task_type="CAUSAL_LM")
)
accelerator = Accelerator(mixed_precision="fp16")
model, optimizer = accelerator.prepare(
    model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
)
losses = []
for _ in range(20):
    ids = (torch.randint(64, (8, 1)) + torch.arange(16)).cuda() % 64
    loss = model(input_ids=ids, labels=ids).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
print(f"SYMPTOM loss {losses[0]:.3f} -> {losses[-1]:.3f}")
