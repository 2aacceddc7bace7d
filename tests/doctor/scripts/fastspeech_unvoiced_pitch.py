"""FastSpeech 2 is trained in bfloat16 autocast on pitch that is standardised for each utterance.

One utterance is whispered and has no voiced phoneme, so numpy takes the mean of nothing and its
pitch is NaN. Its batch turns the loss and then all weights into NaN. Cure: drop utterances without
voiced phonemes when preprocessing.

After https://github.com/ming024/FastSpeech2/issues/241
"""

import sys

import numpy as np
import torch
from transformers import FastSpeech2ConformerConfig, FastSpeech2ConformerModel

EXPECT = {"cause": "bad_input", "where": ["pitch_embed"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
rng = np.random.default_rng(0)
sounds = rng.normal(size=(30, 16))
corpus = []
for index in range(65):
    phonemes = rng.integers(1, 30, 12)
    f0 = (120 + 4 * phonemes + rng.normal(size=12)) * (phonemes > 5) * (index != 37)
    voiced = f0[f0 > 0]
    if fixed and len(voiced) < 2:
        continue
    pitch = (f0 - voiced.mean()) / (voiced.std() + 1e-5) * (f0 > 0)  # culprit
    corpus.append(
        {
            "input_ids": torch.tensor(phonemes),
            "attention_mask": torch.ones(12, dtype=torch.long),
            "duration_labels": torch.full((12,), 2),
            "pitch_labels": torch.tensor(pitch).float()[:, None],
            "energy_labels": torch.tensor(sounds[phonemes, :1]).float(),
            "spectrogram_labels": torch.tensor(sounds[phonemes.repeat(2)]).float(),
        }
    )
config = FastSpeech2ConformerConfig(
    vocab_size=30,
    hidden_size=32,
    num_mel_bins=16,
    encoder_layers=1,
    decoder_layers=1,
    encoder_linear_units=32,
    decoder_linear_units=32,
    speech_decoder_postnet_layers=2,
    speech_decoder_postnet_units=16,
    duration_predictor_channels=16,
    pitch_predictor_channels=16,
    energy_predictor_channels=16,
    pitch_predictor_layers=2,
    decoder_kernel_size=7,
)
model = FastSpeech2ConformerModel(config).to("cuda").train()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
losses = []
for batch in torch.utils.data.DataLoader(corpus, batch_size=4, drop_last=True):
    batch = {name: value.to("cuda") for name, value in batch.items()}
    with torch.autocast("cuda", dtype=torch.bfloat16):
        loss = model(**batch, return_dict=True).loss  # culprit
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"SYMPTOM loss {losses[0]:.3f} -> {losses[-1]:.3f}, {np.isnan(losses).sum()} NaN steps")
