"""A bfloat16 OPT gives each document a perplexity, in order to keep the easiest tenth for
fine-tuning.

The per-document losses are bfloat16, whose steps near 6 are 0.03 wide, so hundreds of documents
share a handful of perplexities and the selection is partly arbitrary. Cure: float32 logits.

After https://github.com/allenai/open-instruct/issues/649
"""

import sys

import torch
import torch.nn.functional as F
from transformers import OPTConfig, OPTForCausalLM

EXPECT = {"cause": "lost_resolution", "where": ["cross_entropy", "log_softmax", "nll_loss"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
config = OPTConfig(
    vocab_size=512,
    hidden_size=32,
    word_embed_proj_dim=32,
    ffn_dim=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    init_std=0.05,
)
model = OPTForCausalLM(config).to("cuda", torch.bfloat16).eval()
documents = torch.randint(4, 512, (256, 64)).to("cuda")
perplexities = []
with torch.no_grad():
    for tokens in documents.split(16):
        logits = model(tokens).logits[:, :-1].mT
        logits = logits.float() if fixed else logits  # culprit
        losses = F.cross_entropy(logits, tokens[:, 1:], reduction="none")  # culprit
        per_document = losses.sum(1) / losses.count_nonzero(1)  # culprit
        perplexities += per_document.exp().tolist()
kept = sorted(perplexities)[:26]
print(
    f"SYMPTOM {len(set(perplexities))} distinct perplexities among {len(perplexities)} documents, "
    f"{perplexities.count(kept[-1])} at the cut"
)
