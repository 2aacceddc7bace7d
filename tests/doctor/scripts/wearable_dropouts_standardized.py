"""A PatchTST classifier learns activities from wearable sensors with the Trainer in bf16.

One recording has a gap stored as NaN. The collator standardizes each channel over the batch, which
spreads the gap to the whole channel, and the weights are NaN after that batch. Cure: standardize
with the observed values only and fill the gaps.

After https://github.com/timeseriesAI/tsai/issues/79
"""

import sys
import tempfile

import numpy as np
import torch
from transformers import PatchTSTConfig, PatchTSTForClassification, Trainer, TrainingArguments

EXPECT = {"cause": "bad_input", "where": ["model.scaler"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
rng = np.random.default_rng(0)
labels = rng.integers(3, size=320)
time = np.arange(48)[None, :, None]
signals = np.sin(0.3 * (1 + labels[:, None, None]) * time + np.arange(3))
signals = (9.8 + signals + 0.3 * rng.normal(size=signals.shape)).astype("float32")
signals[137, 20:25, 1] = np.nan  # The strap lost contact.
records = [{"series": x, "label": y} for x, y in zip(signals, labels, strict=False)]


def collate(rows):
    x = np.stack([row["series"] for row in rows])
    if fixed:
        x = np.nan_to_num((x - np.nanmean(x, (0, 1))) / np.nanstd(x, (0, 1)))
    else:
        x = (x - x.mean((0, 1))) / x.std((0, 1))  # culprit
    targets = torch.tensor([row["label"] for row in rows])
    return {"past_values": torch.from_numpy(x), "target_values": targets}  # culprit


config = PatchTSTConfig(
    num_input_channels=3,
    context_length=48,
    patch_length=8,
    patch_stride=8,
    d_model=16,
    ffn_dim=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_targets=3,
    use_cls_token=True,
)
model = PatchTSTForClassification(config)
with tempfile.TemporaryDirectory() as folder:
    args = TrainingArguments(
        folder,
        per_device_train_batch_size=16,
        num_train_epochs=1,
        learning_rate=1e-2,
        bf16=True,
        logging_steps=1,
        logging_nan_inf_filter=False,
        save_strategy="no",
        report_to=[],
        remove_unused_columns=False,
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    trainer = Trainer(model, args, data_collator=collate, train_dataset=records)
    trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
print(
    f"SYMPTOM loss {losses[0]:.3f} -> {losses[-1]:.3f}, "
    f"{np.isnan(losses).sum()} of {len(losses)} steps NaN"
)
