"""Some transcripts have more symbols than their audio has frames, and the falling float16 scale
gets the blame.

CTC has no alignment for them, so the loss is inf in any precision. Cure: drop those utterances.

After https://github.com/k2-fsa/icefall/issues/1352
"""

import sys

import torch
from accelerate import Accelerator
from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

EXPECT = {"cause": "not_precision", "where": ["ctc_loss"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
config = Wav2Vec2Config(
    vocab_size=12,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    conv_dim=(16, 16),
    conv_stride=(5, 4),
    conv_kernel=(10, 4),
    num_conv_pos_embeddings=8,
    num_conv_pos_embedding_groups=2,
    mask_time_prob=0.0,
    layerdrop=0.0,
    ctc_loss_reduction="mean",
)
accelerator = Accelerator(mixed_precision="fp16")
model = Wav2Vec2ForCTC(config)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=2e-3))
data = [(torch.randn(400), torch.randint(1, 12, (26 if i % 14 == 13 else 6,))) for i in range(88)]
if fixed:
    data = [(wave, text) for wave, text in data if len(text) <= 12]
losses = []
for i in range(0, 80, 4):
    waves, texts = zip(*data[i : i + 4], strict=False)
    labels = torch.nn.utils.rnn.pad_sequence(texts, batch_first=True, padding_value=-100)
    loss = model(torch.stack(waves).cuda(), labels=labels.cuda()).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
print(
    "SYMPTOM infinite losses:",
    losses.count(float("inf")),
    f"loss {losses[0]:.2f} -> {losses[-1]:.2f}",
)
