"""Whisper is trained with Accelerate in float16 on zero-padded clips, with a loss that sums over
each transcript.

A gradient norm is not finite while the scaler looks for its scale. That step is
skipped, and training then goes as in float32. No cure is needed.

After https://github.com/NVIDIA-NeMo/Speech/issues/6033
"""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from transformers import WhisperConfig, WhisperForConditionalGeneration

EXPECT = {"cause": "healthy", "where": []}

torch.manual_seed(0)
config = WhisperConfig(
    vocab_size=32,
    num_mel_bins=16,
    d_model=32,
    encoder_layers=1,
    decoder_layers=1,
    encoder_attention_heads=2,
    decoder_attention_heads=2,
    encoder_ffn_dim=64,
    decoder_ffn_dim=64,
    max_source_positions=24,
    max_target_positions=16,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
    decoder_start_token_id=1,
    begin_suppress_tokens=None,
)
accelerator = Accelerator(mixed_precision="fp16")
model = WhisperForConditionalGeneration(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
model, optimizer = accelerator.prepare(model, optimizer)
sounds = torch.randn(32, 16)
losses, skipped = [], 0
while len(losses) - skipped < 40 and skipped < 20:
    words = 3 + (torch.randint(12, (8, 1)) + torch.arange(8)) % 12
    spoken = torch.arange(8) < torch.randint(4, 9, (8, 1))
    power = 10 ** sounds[words] * spoken[..., None]
    logmel = power.repeat_interleave(6, 1).transpose(1, 2).clamp(min=1e-10).log10()
    features = (logmel.maximum(logmel.amax((1, 2), keepdim=True) - 8) + 4) / 4
    labels = words.masked_fill(~spoken, -100).to(accelerator.device)
    logits = model(features.to(accelerator.device), labels=labels).logits
    loss = F.cross_entropy(logits.transpose(1, 2), labels, reduction="sum") / len(labels)
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(model.parameters(), 5.0)
    optimizer.step()
    optimizer.zero_grad()
    skipped += optimizer.step_was_skipped
    losses.append(loss.item())
print(f"SYMPTOM none, loss {losses[0]:.3f} -> {sum(losses[-5:]) / 5:.3f}, {skipped} steps skipped")
