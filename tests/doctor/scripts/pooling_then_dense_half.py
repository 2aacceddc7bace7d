"""A sentence encoder (DistilBERT, mean pooling, a dense layer) is halved to embed texts faster.

The pooling turns the attention mask into float32, which promotes its result, and the half dense
layer refuses it. Cure: give the mask the type of the token embeddings.

After https://github.com/huggingface/sentence-transformers/issues/1803
"""

import sys

import torch
from torch import nn
from transformers import DistilBertConfig, DistilBertModel

EXPECT = {"cause": "dtype_error", "where": ["pooling", "dense"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


class MeanPooling(nn.Module):
    def forward(self, tokens, mask):
        weights = mask[..., None].to(tokens.dtype if fixed else torch.float32)  # culprit
        return (tokens * weights).sum(1) / weights.sum(1).clamp(min=1)  # culprit


class SentenceEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = DistilBertModel(
            DistilBertConfig(vocab_size=200, dim=32, hidden_dim=64, n_layers=2, n_heads=2)
        )
        self.pooling = MeanPooling()
        self.dense = nn.Linear(32, 16)

    def forward(self, ids, mask):
        pooled = self.pooling(self.words(ids, attention_mask=mask).last_hidden_state, mask)
        return self.dense(pooled).tanh()  # culprit


model = SentenceEncoder().to("cuda").eval()
mask = (torch.arange(16) < torch.randint(4, 17, (8, 1))).long().to("cuda")
ids = torch.randint(1, 200, (8, 16), device="cuda") * mask
with torch.no_grad():
    full = model(ids, mask)
    half = model.half()(ids, mask)
print(f"SYMPTOM embeddings in {half.dtype}, within {(full - half).abs().max():.1e} of float32")
