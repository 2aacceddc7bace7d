"""MobileBERT is fine-tuned for entity tagging with Trainer and fp16=True.

Its NoNorm layers only multiply and shift, so the hidden values of the first token grow from layer
to layer, as in the released checkpoint (imitated here with a large [CLS] embedding and gains above
one). They pass 65504 inside the encoder, the loss is NaN and every step is skipped. Cure: bf16.

After https://github.com/huggingface/transformers/issues/11327
"""

import sys
import tempfile

import torch
from transformers import (
    MobileBertConfig,
    MobileBertForTokenClassification,
    Trainer,
    TrainingArguments,
)

EXPECT = {
    "cause": "overflow",
    "where": ["encoder.layer.3.bottleneck", "encoder.layer.2.output.bottleneck.LayerNorm"],
}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
config = MobileBertConfig(
    vocab_size=60,
    hidden_size=32,
    embedding_size=16,
    intra_bottleneck_size=16,
    intermediate_size=32,
    num_hidden_layers=4,
    num_attention_heads=2,
    num_feedforward_networks=2,
    trigram_input=False,
    max_position_embeddings=16,
    num_labels=4,
)
model = MobileBertForTokenClassification(config)
with torch.no_grad():
    model.mobilebert.embeddings.word_embeddings.weight.normal_(0, 0.2)[1] *= 20000
    for layer in model.mobilebert.encoder.layer:
        layer.output.bottleneck.LayerNorm.weight[:4] = 8
        layer.bottleneck.attention.dense.weight.mul_(1e-3)
        layer.attention.self.value.weight.mul_(1e-3)
ids = torch.randint(2, 60, (192, 12))
ids[:, 0] = 1
tags = ids % 4
tags[:, 0] = -100
data = [{"input_ids": i, "labels": t} for i, t in zip(ids, tags, strict=False)]


def evaluate():
    with torch.no_grad():
        return (
            type(model)
            .forward(model.eval(), ids.to(model.device), labels=tags.to(model.device))
            .loss
        )


before = evaluate()
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=24,
        per_device_train_batch_size=16,
        learning_rate=3e-4,
        fp16=not fixed,
        bf16=fixed,  # culprit
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        logging_nan_inf_filter=False,
        dataloader_pin_memory=False,
    )
    result = Trainer(model, arguments, train_dataset=data).train()
print(
    f"SYMPTOM mean training loss {result.training_loss:.3f}, fp32 loss "
    f"{before:.3f} -> {evaluate():.3f}"
)
