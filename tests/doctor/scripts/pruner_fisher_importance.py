"""The MLP channels of a float16 Llama are ranked for pruning by their second-order importance.

The Fisher diagonal is the mean of squared gradients over calibration texts. The gradients are
around 1e-4, so their squares round to zero in float16: the channels get importance zero and the
choice of what to prune is arbitrary. Cure: square and accumulate in float32.

After https://github.com/horseee/LLM-Pruner/issues/23
"""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

EXPECT = {"cause": "underflow", "where": []}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=256,
    hidden_size=48,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    max_position_embeddings=512,
    initializer_range=0.008,
)
model = LlamaForCausalLM(config).to("cuda", torch.float16).eval()
weights = [layer.mlp.up_proj.weight for layer in model.model.layers]
kind = torch.float32 if fixed else torch.float16  # culprit
fisher = [torch.zeros_like(weight, dtype=kind) for weight in weights]
examples = 10
for _ in range(examples):
    ids = torch.randint(3, 256, (1, 512)).to("cuda")
    model.zero_grad()
    model(ids, labels=ids).loss.backward()
    for total, weight in zip(fisher, weights, strict=True):
        grad = weight.grad.to(kind)
        total += grad * grad / examples  # culprit

unranked = 0
with torch.no_grad():
    for total, weight, layer in zip(fisher, weights, model.model.layers, strict=True):
        importance = (0.5 * total.float() * weight.float() ** 2).sum(1)
        unranked += int((importance == 0).sum())
        layer.mlp.down_proj.weight[:, importance.argsort()[:32]] = 0
zeros = torch.stack(fisher).eq(0).float().mean().item()
print(f"SYMPTOM {zeros:.1%} of the Fisher entries are zero, {unranked} of 256 channels tie at zero")
