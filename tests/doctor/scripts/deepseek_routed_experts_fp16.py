"""A DeepSeek-V2 that was trained in bfloat16 is loaded in float16 to score documents.

The experts of its second layer write large values into one channel, as trained experts do, and
their output is multiplied by routed_scaling_factor = 16. That passes 65504, and the next norm
makes the scores NaN. Cure: load the model in bfloat16.

After https://github.com/deepseek-ai/DeepSeek-V2/issues/93
"""

import sys

import torch
from transformers import DeepseekV2Config, DeepseekV2ForCausalLM

EXPECT = {"cause": "overflow", "where": ["layers.1.mlp"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
config = DeepseekV2Config(
    vocab_size=200,
    hidden_size=64,
    intermediate_size=96,
    moe_intermediate_size=32,
    num_hidden_layers=3,
    num_attention_heads=4,
    num_key_value_heads=4,
    first_k_dense_replace=1,
    n_routed_experts=4,
    n_shared_experts=1,
    num_experts_per_tok=2,
    n_group=1,
    topk_group=1,
    routed_scaling_factor=16.0,
    kv_lora_rank=16,
    q_lora_rank=16,
    qk_rope_head_dim=8,
    qk_nope_head_dim=8,
    v_head_dim=16,
    initializer_range=0.1,
    experts_implementation="eager",
)
model = DeepseekV2ForCausalLM(config).eval()
with torch.no_grad():  # Stands in for the checkpoint's outlier channel.
    layer = model.model.layers[1]
    layer.post_attention_layernorm.weight *= 4
    layer.mlp.experts.gate_up_proj *= 3
    layer.mlp.experts.down_proj[:, 7] *= 100
model = model.to("cuda", torch.bfloat16 if fixed else torch.float16)  # culprit

scores = []
for _ in range(12):
    ids = torch.randint(3, 200, (1, 48)).to("cuda")
    with torch.no_grad():
        scores.append(model(ids, labels=ids).loss.item())
scores = torch.tensor(scores)
print(f"SYMPTOM {int(scores.isnan().sum())} of 12 documents score NaN, mean {scores.mean():.3f}")
