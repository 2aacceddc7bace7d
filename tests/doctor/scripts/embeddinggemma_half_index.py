"""A Gemma 3 text encoder embeds a corpus and its queries in float16, for search on an older GPU.

The norms after each block have very large gains in a few channels, as in the released weights, so
their output passes 65504 in the last layer. Many embeddings are NaN and recall collapses.
Cure: bfloat16.

After https://github.com/unslothai/unsloth/pull/4014
"""

import sys

import torch
import torch.nn.functional as F
from transformers import AutoModel, Gemma3TextConfig

EXPECT = {"cause": "overflow", "where": ["layers.3.post_attention_layernorm"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
config = Gemma3TextConfig(
    vocab_size=300,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=4,
    head_dim=16,
    num_attention_heads=4,
    num_key_value_heads=1,
    sliding_window=64,
    use_bidirectional_attention=True,
)
dtype = torch.bfloat16 if fixed else torch.float16  # culprit
model = AutoModel.from_config(config, dtype=dtype).to("cuda").eval()  # culprit
with torch.no_grad():
    for layer, gain in zip(model.layers, (30, 300, 3000, 12000), strict=False):
        for norm in (layer.post_attention_layernorm, layer.post_feedforward_layernorm):
            norm.weight.fill_(gain / 4)
            norm.weight[::8] = 1.7 * gain


@torch.no_grad()
def embed(ids):
    hidden = model(ids.to("cuda"), use_cache=False).last_hidden_state
    return F.normalize(hidden.float().mean(1), dim=-1)


passages = torch.randint(3, 300, (64, 24))
queries = passages.clone()
queries[:, -2:] = torch.randint(3, 300, (64, 2))  # Near duplicates.
index = torch.cat([embed(part) for part in passages.split(16)])
asked = torch.cat([embed(part) for part in queries.split(16)])
recall = ((asked @ index.T).argmax(1).cpu() == torch.arange(64)).float().mean()
print(
    f"SYMPTOM {index.isnan().any(1).sum().item()} of 64 passages embed to NaN, "
    f"recall@1 {recall:.2f}"
)
