"""A serving loop samples from a float16 Mistral, and one client asks for a temperature of 1e-4
to get nearly greedy answers.

Its logits divided by the temperature pass float16's range, the probabilities are NaN and the
client gets token 0 over and over. Cure: sample in float32.

After https://github.com/microsoft/aici/issues/19
"""

import sys

import torch
from transformers import MistralConfig, MistralForCausalLM

EXPECT = {"cause": "overflow", "where": []}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
config = MistralConfig(
    vocab_size=512,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
)
model = MistralForCausalLM(config)
torch.nn.init.normal_(model.lm_head.weight, std=0.5)  # Logits as wide as a trained model's.
model = model.to("cuda").half().eval()
temperatures = torch.tensor([1.0, 0.7, 1e-4, 0.2], device="cuda")
tokens = torch.randint(1, 512, (4, 10), device="cuda")
cache, agree, broken = None, 0, 0
with torch.no_grad():
    for _ in range(16):
        out = model(tokens, past_key_values=cache, use_cache=True)
        cache = out.past_key_values
        logits = out.logits[:, -1].float() if fixed else out.logits[:, -1]  # culprit
        greedy = logits.argmax(-1)
        logits = logits / temperatures.to(logits.dtype)[:, None]  # culprit
        probs = logits.softmax(-1, dtype=torch.float32)
        tokens = (probs / torch.empty_like(probs).exponential_()).argmax(-1, keepdim=True)
        agree += int(tokens[2, 0] == greedy[2])
        broken += int(probs.isnan().any(-1).sum())
print(f"SYMPTOM {broken} NaN distributions, the cold request is greedy at {agree} of 16 tokens")
