"""A BERT tagger gathers each word's first subword into a fresh buffer before its classifier.

The buffer is always float32, so once the model is cast to half for prediction the classifier
crashes on mixed types. Cure: make the buffer in the encoder's type.

After https://github.com/kamalkraj/BERT-NER/issues/41
"""

import sys

import torch
import torch.nn.functional as F
from transformers import BertConfig, BertModel

EXPECT = {"cause": "dtype_error", "where": ["classifier"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        config = BertConfig(
            vocab_size=40,
            hidden_size=32,
            num_hidden_layers=2,
            num_attention_heads=2,
            intermediate_size=64,
        )
        self.bert = BertModel(config, add_pooling_layer=False)
        self.classifier = torch.nn.Linear(32, 5)

    def forward(self, ids, starts):
        hidden = self.bert(ids).last_hidden_state
        dtype = hidden.dtype if fixed else torch.float32  # culprit
        words = torch.zeros(hidden.shape, dtype=dtype, device=hidden.device)  # culprit
        for row, start in enumerate(starts):
            words[row, : int(start.sum())] = hidden[row, start]
        return self.classifier(words)  # culprit


def batch():
    ids = torch.randint(1, 40, (8, 16))
    starts, tags = ids < 30, torch.full((8, 16), -100)
    for row, start in enumerate(starts):
        tags[row, : int(start.sum())] = ids[row, start] % 5
    return ids.to("cuda"), starts.to("cuda"), tags.to("cuda")


model = Tagger().to("cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
for _ in range(15):
    ids, starts, tags = batch()
    F.cross_entropy(model(ids, starts).transpose(1, 2), tags).backward()
    optimizer.step()
    optimizer.zero_grad()
model.half().eval()
ids, starts, tags = batch()
with torch.no_grad():
    predicted = model(ids, starts).argmax(-1)
print(f"SYMPTOM no crash, accuracy {(predicted == tags)[tags >= 0].float().mean():.2f}")
