"""Wav2Vec2 is pretrained in float16 through Accelerate.

It looks risky: Gumbel noise, distractors equal to the target set to -inf, and logits divided by a
temperature of 0.1. Nothing goes wrong, and it learns as in float32.

After https://github.com/huggingface/transformers/issues/14471
"""

import numpy as np
import torch
from accelerate import Accelerator
from transformers import Wav2Vec2Config, Wav2Vec2ForPreTraining
from transformers.models.wav2vec2.modeling_wav2vec2 import (
    _compute_mask_indices,
    _sample_negative_indices,
)

EXPECT = {"cause": "healthy", "where": []}

torch.manual_seed(0)
np.random.seed(0)
accelerator = Accelerator(mixed_precision="fp16")
config = Wav2Vec2Config(
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    conv_dim=(16, 16),
    conv_kernel=(10, 4),
    conv_stride=(5, 4),
    num_conv_pos_embeddings=8,
    num_conv_pos_embedding_groups=2,
    num_codevectors_per_group=8,
    codevector_dim=16,
    proj_codevector_dim=16,
    layerdrop=0.0,
    feat_extract_norm="layer",
    do_stable_layer_norm=True,
)
model = Wav2Vec2ForPreTraining(config).train()
frames = int(model._get_feat_extract_output_lengths(800))
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, eps=1e-6)
model, optimizer = accelerator.prepare(model, optimizer)
losses, skipped = [], 0
for _ in range(50):
    waves = torch.sin(torch.rand(4, 4, 1) * torch.arange(200)).flatten(1) + 0.05 * torch.randn(
        4, 800
    )
    mask = _compute_mask_indices((4, frames), 0.4, 2, min_masks=2)
    negatives = _sample_negative_indices((4, frames), 8, mask)
    output = model(
        waves.to(accelerator.device),
        mask_time_indices=torch.tensor(mask).to(accelerator.device),
        sampled_negative_indices=torch.tensor(negatives).long().to(accelerator.device),
    )
    loss = output.loss / int(mask.sum())
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()
    skipped += accelerator.optimizer_step_was_skipped
    losses.append(loss.item())
print(
    f"SYMPTOM none: loss {np.mean(losses[:5]):.3f} -> {np.mean(losses[-10:]):.3f}, {skipped} skips"
)
