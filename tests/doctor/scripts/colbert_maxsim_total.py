"""A bfloat16 ColBERT reranks 100 similar passages for each query by MaxSim.

The maxima of the 32 query tokens add up to about 30, where bfloat16 counts in eighths. The
candidates fall onto a handful of scores and the top of the ranking is decided by their order in the
list. Cure: score in float32.

After https://github.com/lightonai/pylate/pull/237
"""

import sys

import torch
import torch.nn.functional as F
from transformers import BertConfig, BertModel

EXPECT = {"cause": "lost_resolution", "where": []}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
config = BertConfig(
    vocab_size=500, hidden_size=48, intermediate_size=96, num_hidden_layers=1, num_attention_heads=2
)
encoder = BertModel(config, add_pooling_layer=False).eval()
with torch.no_grad():  # Trained token vectors share a large common direction.
    encoder.encoder.layer[-1].output.LayerNorm.bias.normal_(std=3.0)
encoder = encoder.to("cuda", torch.bfloat16)
projection = torch.nn.Linear(48, 64, bias=False).to("cuda", torch.bfloat16)


@torch.no_grad()
def encode(ids):
    vectors = projection(encoder(ids.to("cuda")).last_hidden_state)
    return F.normalize(vectors.float() if fixed else vectors, dim=-1)


def maxsim(query, passages):
    similarity = torch.einsum("qd,ptd->pqt", query, passages)  # culprit
    return similarity.max(-1).values.sum(-1)  # culprit


hits, distinct = 0, []
for _ in range(16):
    query = torch.randint(5, 500, (1, 32))
    passages = torch.randint(5, 500, (100, 40))
    passages[:, :12] = query[:, :12]  # All candidates are on the topic.
    answer = int(torch.randint(100, ()))
    passages[answer, :17] = query[0, :17]
    scores = maxsim(encode(query)[0], encode(passages))
    hits += int(scores.argmax()) == answer
    distinct.append(len(set(scores.tolist())))
print(f"SYMPTOM {sum(distinct) / 16:.1f} distinct scores in 100, answer first in {hits} of 16")
