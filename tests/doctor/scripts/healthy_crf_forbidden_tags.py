"""An ELECTRA tagger with a CRF is trained under float16 autocast.

Forbidden BIO transitions score -10000 and the partition function is a long chain of logsumexp,
but the chain runs in float32. Nothing goes wrong and no cure is needed.

After https://github.com/Louis-udm/NER-BERT-CRF/issues/2
"""

import torch
from transformers import ElectraConfig, ElectraForTokenClassification

EXPECT = {"cause": "healthy", "where": []}

torch.manual_seed(0)
OUTSIDE, BEGIN, INSIDE = range(3)


class CRF(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.transitions = torch.nn.Parameter(torch.zeros(3, 3))
        self.register_buffer("forbidden", torch.zeros(3, 3))
        self.forbidden[OUTSIDE, INSIDE] = -10000.0

    def forward(self, emissions, tags):
        moves = self.transitions + self.forbidden
        gold = emissions.gather(-1, tags[..., None]).sum((1, 2))
        gold = gold + moves[tags[:, :-1], tags[:, 1:]].sum(1)
        alpha = emissions[:, 0] + self.forbidden[OUTSIDE]
        for t in range(1, tags.shape[1]):
            alpha = (alpha[:, :, None] + moves).logsumexp(1) + emissions[:, t]
        return (alpha.logsumexp(1) - gold).mean()


config = ElectraConfig(
    vocab_size=32,
    embedding_size=32,
    hidden_size=32,
    num_hidden_layers=2,
    num_attention_heads=2,
    intermediate_size=64,
    num_labels=3,
)
encoder, crf = ElectraForTokenClassification(config).to("cuda"), CRF().to("cuda")
optimizer = torch.optim.AdamW([*encoder.parameters(), *crf.parameters()], lr=5e-3)
scaler = torch.amp.GradScaler("cuda")
losses = []
for _ in range(40):
    ids = torch.randint(1, 32, (16, 20), device="cuda")
    name = ids > 20
    tags = name.long()
    tags[:, 1:] += name[:, 1:] & name[:, :-1]
    with torch.autocast("cuda", dtype=torch.float16):
        loss = crf(encoder(ids).logits.float(), tags)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    losses.append(loss.item())
print(f"SYMPTOM none, loss {losses[0]:.3f} -> {losses[-1]:.3f}, scale {scaler.get_scale():g}")
