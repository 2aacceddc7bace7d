"""An Audio Spectrogram Transformer learns keywords in float16 with SGD and gradient clipping.

The gradients are clipped while they still carry the loss scale, and are divided by it afterwards,
so the steps are thousands of times too short and the loss stays flat. Cure: unscale first.

After https://github.com/rwth-i6/returnn/pull/1595
"""

import sys

import torch
from transformers import ASTConfig, ASTForAudioClassification

EXPECT = {"cause": "scaler_misuse", "where": ["clip_grad"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
config = ASTConfig(
    hidden_size=32,
    num_hidden_layers=2,
    num_attention_heads=2,
    intermediate_size=64,
    num_mel_bins=32,
    max_length=48,
    patch_size=8,
    frequency_stride=8,
    time_stride=8,
    num_labels=4,
)
model = ASTForAudioClassification(config).to("cuda")
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
scaler = torch.amp.GradScaler("cuda")
formants = torch.randn(4, 1, 32)
losses = []
for _ in range(30):
    labels = torch.randint(4, (16,))
    spectrograms = formants[labels] + 0.5 * torch.randn(16, 48, 32)
    with torch.autocast("cuda", dtype=torch.float16):
        loss = model(spectrograms.to("cuda"), labels=labels.to("cuda")).loss
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    if fixed:
        scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # culprit
    scaler.step(optimizer)
    scaler.update()
    losses.append(loss.item())
print(f"SYMPTOM loss {losses[0]:.3f} -> {losses[-1]:.3f}")
