"""A phone recogniser is fine-tuned under bf16 autocast on filterbanks normalised per utterance.

One recording was upsampled from the telephone band, so its top bins sit on the floor and have
no variance. The loader divides zero by zero, the batch holds NaN, and the weights follow. Cure:
a floor under the deviation.

After https://github.com/xinjli/allosaurus/issues/64
"""

import sys

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from transformers import Wav2Vec2BertConfig, Wav2Vec2BertForCTC

EXPECT = {"cause": "bad_input", "where": ["feature_projection.layer_norm"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
rng = np.random.default_rng(0)
templates = 2 * rng.normal(size=(10, 16))


class Utterances(Dataset):
    def __len__(self):
        return 80

    def __getitem__(self, index):
        phones = rng.permutation(9)[:5] + 1
        bank = templates[phones].repeat(6, 0) + rng.normal(size=(30, 16)) - 6
        if index == 45:
            bank[:, 12:] -= 30  # Nothing above 4 kHz.
        bank = np.maximum(bank, -16).astype(np.float32)
        deviation = np.maximum(bank.std(0), 1e-3) if fixed else bank.std(0)  # culprit
        return (bank - bank.mean(0)) / deviation, phones  # culprit


config = Wav2Vec2BertConfig(
    vocab_size=10,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    feature_projection_input_dim=16,
    conv_depthwise_kernel_size=7,
    apply_spec_augment=False,
    mask_time_prob=0.0,
    layerdrop=0.0,
    ctc_loss_reduction="mean",
)
model = Wav2Vec2BertForCTC(config).to("cuda")
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
losses = []
for features, phones in DataLoader(Utterances(), 4):
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(features.to("cuda"), labels=phones.to("cuda")).loss  # culprit
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
print(f"SYMPTOM loss {losses[0]:.3f} -> {losses[-1]:.3f}, {np.isnan(losses).sum()} NaN steps")
