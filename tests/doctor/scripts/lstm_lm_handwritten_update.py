"""A word-level LSTM language model with a hand-written SGD update is moved to float16 autocast.

The loss is scaled, but the update loop reads the gradients as they are, 1024 times too large, and
the scaler never unscales, steps or updates. The loss explodes. Cure: step an optimizer through the
scaler.

After https://github.com/nerfstudio-project/nerfacc/issues/307
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"cause": "scaler_misuse", "where": []}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


class WordModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(40, 32)
        self.lstm = nn.LSTM(32, 48, batch_first=True)
        self.decoder = nn.Linear(48, 40)

    def forward(self, words):
        return self.decoder(self.lstm(self.embedding(words))[0])


model = WordModel().to("cuda")
rate = 3.0
optimizer = torch.optim.SGD(model.parameters(), lr=rate)
scaler = torch.amp.GradScaler("cuda", init_scale=1024)
losses = []
for _ in range(24):
    words = (torch.randint(1, 3, (16, 25)).cumsum(1) % 40).to("cuda")
    with torch.autocast("cuda", dtype=torch.float16):
        loss = F.cross_entropy(model(words[:, :-1]).flatten(0, 1), words[:, 1:].flatten())
    model.zero_grad()
    scaler.scale(loss).backward()  # culprit
    if fixed:
        scaler.step(optimizer)
        scaler.update()
    else:
        for p in model.parameters():
            p.data.add_(p.grad, alpha=-rate)  # culprit
    losses.append(loss.item())
print(f"SYMPTOM loss {losses[0]:.3f} -> {losses[-1]:.3f}, highest {max(losses):.3f}")
