"""A bfloat16 Whisper is fine-tuned with LoRA under autocast, and transcribes a few clips now and
then.

Training works, but generate() runs outside autocast, where the float32 log-mel features meet
the encoder's bfloat16 convolution, and the first evaluation crashes. Cure: cast the features.

After https://github.com/huggingface/transformers/issues/30673
"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import WhisperConfig, WhisperForConditionalGeneration

EXPECT = {"cause": "dtype_error", "where": ["encoder.conv1"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
config = WhisperConfig(
    vocab_size=60,
    num_mel_bins=16,
    d_model=32,
    encoder_layers=1,
    decoder_layers=1,
    encoder_attention_heads=2,
    decoder_attention_heads=2,
    encoder_ffn_dim=64,
    decoder_ffn_dim=64,
    max_source_positions=30,
    max_target_positions=24,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
    decoder_start_token_id=1,
    begin_suppress_tokens=None,
)
base = WhisperForConditionalGeneration(config).to("cuda", torch.bfloat16)
model = get_peft_model(base, LoraConfig(r=4, target_modules=["q_proj", "v_proj", "fc2"]))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-3)
features = torch.randn(4, 16, 60).to("cuda")
labels = torch.randint(3, 60, (4, 8)).to("cuda")
losses, transcripts = [], 0
for step in range(1, 13):
    with torch.autocast("cuda", dtype=torch.bfloat16):
        loss = model.train()(input_features=features, labels=labels).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    if step % 6 == 0:
        clips = features.to(base.dtype) if fixed else features  # culprit
        tokens = model.eval().generate(input_features=clips, max_new_tokens=8)  # culprit
        transcripts += len(tokens)
print(f"SYMPTOM loss {losses[0]:.3f} -> {losses[-1]:.3f}, {transcripts} clips transcribed")
