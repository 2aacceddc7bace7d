"""A LoRA adapter gets a short, gentle fine-tuning on a bfloat16 Qwen3 and is merged for export.

Most entries of the adapter's product are below half a bfloat16 step of the weight they are added
to, so the merged model loses much of what was learnt. Cure: merge and export in float32.

After https://github.com/OpenBMB/MiniCPM-V/issues/502
"""

import copy
import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import Qwen3Config, Qwen3ForCausalLM

EXPECT = {"cause": "lost_update", "where": ["tuners/lora/layer.py"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
config = Qwen3Config(
    vocab_size=128,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    head_dim=16,
    num_attention_heads=4,
    num_key_value_heads=2,
    tie_word_embeddings=False,
)
base = Qwen3ForCausalLM(config).to("cuda", torch.bfloat16)
model = get_peft_model(base, LoraConfig(r=8, lora_alpha=8, target_modules="all-linear"))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-6)
ids = ((torch.randint(8, (8, 1)) + torch.arange(16)) % 8).to("cuda")


def evaluate(network):  # In float32, so that only the stored weights count.
    with torch.no_grad():
        return copy.deepcopy(network).float()(ids, labels=ids).loss.item()


before = evaluate(model)
for _ in range(20):
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
with_adapter = evaluate(model)
if fixed:
    model.float()
layers = [m.base_layer for m in model.modules() if hasattr(m, "base_layer")]
old = torch.cat([layer.weight.flatten() for layer in layers])
merged = model.merge_and_unload()  # culprit
same = (old == torch.cat([layer.weight.flatten() for layer in layers])).float().mean()
print(
    f"SYMPTOM loss gain {before - with_adapter:.4f} with the adapter, "
    f"{before - evaluate(merged):.4f} merged, {same:.0%} of the weights unchanged by the merge"
)
