"""A BLOOM that was trained in bfloat16 is served in float16 to score prompts.

Two blocks each write a massive value into one channel of the residual stream. Either fits in
float16, their sum does not, and the log-probabilities are NaN. Cure: serve in bfloat16.

After https://github.com/huggingface/transformers-bloom-inference/issues/38
"""

import sys

import torch
from transformers import BloomConfig, BloomForCausalLM

EXPECT = {"cause": "overflow", "where": ["h.2.mlp", "dropout_add"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
model = BloomForCausalLM(BloomConfig(vocab_size=128, hidden_size=64, n_layer=4, n_head=4))
with torch.no_grad():  # Stands for the checkpoint: a few neurons feed one outlier channel.
    for block in model.transformer.h[1:3]:
        block.mlp.dense_h_to_4h.bias[:8] = 60
        block.mlp.dense_h_to_4h.weight[:8] *= 10
        block.mlp.dense_4h_to_h.weight[11, :8] = 80
model = model.to("cuda", torch.bfloat16 if fixed else torch.float16).eval()  # culprit

scores = []
with torch.no_grad():
    for prompts in torch.randint(4, 128, (6, 4, 32)).to("cuda"):
        logits = model(prompts).logits[:, :-1].float()
        scores.append(logits.log_softmax(-1).gather(-1, prompts[:, 1:, None]).sum((1, 2)))
scores = torch.cat(scores)
print(f"SYMPTOM {scores.isnan().sum()} of {len(scores)} scores are NaN, mean {scores.mean():.2f}")
