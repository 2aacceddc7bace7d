"""SpeechT5 is fine-tuned for speech synthesis with accelerate in fp16.

Padded frames of the target hold -100 and are fed to the decoder, the stop loss is weighted, and the
guided attention weights vanish on the diagonal. It trains as in float32. Nothing needs a cure.

After https://github.com/huggingface/transformers/pull/21824
"""

import torch
from accelerate import Accelerator
from transformers import SpeechT5Config, SpeechT5ForTextToSpeech

EXPECT = {"cause": "healthy", "where": []}

torch.manual_seed(0)
config = SpeechT5Config(
    vocab_size=20,
    hidden_size=32,
    encoder_layers=1,
    decoder_layers=1,
    encoder_attention_heads=2,
    decoder_attention_heads=2,
    encoder_ffn_dim=64,
    decoder_ffn_dim=64,
    num_mel_bins=12,
    speech_decoder_prenet_units=32,
    speech_decoder_postnet_units=16,
    speech_decoder_postnet_layers=2,
    speaker_embedding_dim=8,
    encoder_layerdrop=0.0,
    decoder_layerdrop=0.0,
    use_cache=False,
    max_speech_positions=64,
    max_text_positions=32,
    encoder_max_relative_position=8,
)
model = SpeechT5ForTextToSpeech(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
accelerator = Accelerator(mixed_precision="fp16")
model, optimizer = accelerator.prepare(model, optimizer)
sounds = 0.5 * torch.randn(20, 12) - torch.linspace(1, 4, 12)
losses = []
for _ in range(30):
    spoken = torch.arange(8) < torch.randint(4, 9, (6, 1))
    text = torch.randint(4, 20, (6, 8)).masked_fill(~spoken, config.pad_token_id)
    mel = sounds[text].masked_fill(~spoken[..., None], -100).repeat_interleave(2, 1)
    batch = {
        "input_ids": text,
        "attention_mask": spoken.long(),
        "labels": mel,
        "speaker_embeddings": torch.randn(6, 8),
    }
    loss = model(**{key: value.to(accelerator.device) for key, value in batch.items()}).loss
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
print(f"SYMPTOM none: loss {losses[0]:.3f} -> {sum(losses[-5:]) / 5:.3f}")
