"""A small vision-language model writes projected image features into the token embeddings.

The embeddings stay fp32 and the projection is bfloat16, so the indexed assignment raises, at
the first batch with a picture. Cure: cast the features.

After https://github.com/huggingface/transformers/issues/47689
"""

import sys

import torch
from accelerate import Accelerator
from torch import nn
from transformers import MistralConfig, MistralForCausalLM

EXPECT = {"cause": "dtype_error", "where": ["index_put", "__setitem__"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.lm = MistralForCausalLM(
            MistralConfig(
                vocab_size=64,
                hidden_size=32,
                intermediate_size=64,
                num_hidden_layers=1,
                num_attention_heads=2,
                num_key_value_heads=1,
            )
        )
        self.projector = nn.Linear(12, 32)

    def forward(self, ids, patches=None):
        embeds = self.lm.get_input_embeddings()(ids).clone()
        if patches is not None:
            features = self.projector(patches).flatten(0, 1)
            embeds[ids == 0] = features.to(embeds.dtype) if fixed else features  # culprit
        return self.lm(inputs_embeds=embeds, labels=ids.masked_fill(ids == 0, -100)).loss


accelerator = Accelerator(mixed_precision="bf16")
model = Captioner()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=3e-3))
done = 0
try:
    for step in range(16):
        ids, patches = (torch.randint(60, (8, 1)) + torch.arange(14)).cuda() % 60 + 1, None
        if step % 4 == 3:
            ids[:, :4], patches = 0, torch.randn(8, 4, 12).cuda()
        accelerator.backward(model(ids, patches))
        optimizer.step()
        optimizer.zero_grad()
        done += 1
finally:
    print("SYMPTOM steps completed:", done, "of 16")
