"""A speaker embedder is trained with an additive angular margin, float16 autocast and a scaler.

It takes sqrt(1 - cos**2), multiplies the logits by 30, and its first steps are skipped while
the scale comes down. The root is clamped and in float32, and it trains as in float32. Nothing
needs a cure.

After https://github.com/ronghuaiyang/arcface-pytorch/issues/32
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {"cause": "healthy", "where": []}

torch.manual_seed(0)


class SpeakerNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.frames = nn.Sequential(
            nn.Conv1d(20, 32, 5),
            nn.ReLU(),
            nn.BatchNorm1d(32),
            nn.Conv1d(32, 32, 3, dilation=2),
            nn.ReLU(),
            nn.BatchNorm1d(32),
        )
        self.attention = nn.Conv1d(32, 1, 1, bias=False)
        self.embedding = nn.Linear(32, 16)
        self.speakers = nn.Parameter(0.2 * torch.randn(10, 16))

    def forward(self, fbank, valid, speaker):
        hidden = self.frames(fbank)
        scores = self.attention(hidden).masked_fill(~valid[:, None], -math.inf)
        embedding = self.embedding((hidden * scores.softmax(-1)).sum(-1))
        cosine = F.linear(F.normalize(embedding), F.normalize(self.speakers)).float()
        sine = (1 - cosine**2).clamp(1e-9, 1).sqrt()
        shifted = cosine * math.cos(0.2) - sine * math.sin(0.2)
        return F.cross_entropy(
            30 * torch.where(F.one_hot(speaker, 10).bool(), shifted, cosine), speaker
        )


model = SpeakerNet().to("cuda")
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
scaler = torch.amp.GradScaler("cuda")
voices = torch.randn(10, 20, 1)
losses = []
for _ in range(70):
    speaker = torch.randint(10, (24,))
    fbank = voices[speaker] + 1.5 * torch.randn(24, 20, 40)
    valid = torch.arange(32) < torch.randint(16, 33, (24, 1))
    with torch.autocast("cuda", dtype=torch.float16):
        loss = model(fbank.to("cuda"), valid.to("cuda"), speaker.to("cuda"))
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 5.0)
    scaler.step(optimizer)
    scaler.update()
    losses.append(loss.item())
print(
    f"SYMPTOM none: loss {losses[0]:.3f} -> {sum(losses[-5:]) / 5:.3f}, scale "
    f"{scaler.get_scale():g}"
)
