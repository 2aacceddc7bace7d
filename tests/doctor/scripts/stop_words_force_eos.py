"""A chat model is served in float16, with a logits processor that forces the end token once a stop
word has been written.

The processor writes 2**30 into the half scores of a hand-written decoding loop. That number does
not fit: it is stored as inf (older torch refused the write), and sampling crashes at the first stop
word. Cure: write the largest number of the type.

After https://github.com/QwenLM/Qwen/issues/32
"""

import sys

import torch
from transformers import AutoModelForCausalLM, LogitsProcessor, Qwen2Config

EXPECT = {"cause": "overflow", "where": []}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
EOS = 0


class StopWords(LogitsProcessor):
    def __init__(self, words):
        self.words = set(words)

    def __call__(self, input_ids, scores):
        top = torch.finfo(scores.dtype).max if fixed else float(2**30)  # culprit
        for row, last in enumerate(input_ids[:, -1].tolist()):
            if last in self.words or last == EOS:
                scores[row, EOS] = top  # culprit
        return scores


config = Qwen2Config(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
)
model = AutoModelForCausalLM.from_config(config, dtype=torch.float16).to("cuda").eval()
processor = StopWords(range(1, 9))
ids = torch.randint(9, 64, (4, 6), device="cuda")
cache = None
with torch.no_grad():
    for _ in range(40):
        output = model(ids if cache is None else ids[:, -1:], past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        scores = processor(ids, output.logits[:, -1])
        ids = torch.cat([ids, torch.multinomial(scores.softmax(-1), 1)], 1)
        if (ids[:, -1] == EOS).all():
            break
print(
    f"SYMPTOM {(ids[:, -1] == EOS).sum().item()} of 4 replies ended, after "
    f"{ids.shape[1] - 6} tokens"
)
