"""A bfloat16 cross-encoder reranks the first stage's candidates, all of which look relevant.

The logits differ, but their sigmoid is taken in bfloat16, where nearly all round to 1.0. The ties
keep the incoming order and the reranker adds nothing. Cure: take the sigmoid in float32.

After https://github.com/ggozad/haiku.rag/pull/529
"""

import copy
import sys

import torch
from torchmetrics.functional.retrieval import retrieval_reciprocal_rank
from transformers import XLMRobertaConfig, XLMRobertaForSequenceClassification

EXPECT = {"cause": "lost_resolution", "where": ["sigmoid"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
config = XLMRobertaConfig(
    vocab_size=256,
    hidden_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    intermediate_size=128,
    num_labels=1,
    initializer_range=0.2,
)
reference = XLMRobertaForSequenceClassification(config).eval()
pairs = torch.randint(4, 256, (12, 20, 24))
pairs[:, :, :8] = pairs[:, :1, :8]  # Twenty passages after the same query.
pairs[:, :, 0] = config.bos_token_id
with torch.no_grad():  # Stands in for a trained head, confident of the shortlisted passages.
    exact = reference(pairs.flatten(0, 1)).logits.view(12, 20)
    reference.classifier.out_proj.bias += 8 - exact.mean()
model = copy.deepcopy(reference).to("cuda", torch.bfloat16)
ranks, distinct = [], []
for candidates, truth in zip(pairs, exact, strict=True):
    with torch.no_grad():
        logits = model(candidates.to("cuda")).logits[:, 0]
        scores = torch.sigmoid(logits.float() if fixed else logits)  # culprit
    scores = scores.float().cpu()
    ranks.append(retrieval_reciprocal_rank(scores, truth == truth.max()))
    distinct.append(len(scores.unique()))
print(f"SYMPTOM MRR {sum(ranks) / 12:.3f}, {sum(distinct) / 12:.1f} distinct scores among 20")
