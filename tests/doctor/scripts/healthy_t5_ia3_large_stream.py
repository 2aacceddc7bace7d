"""A T5 with frozen bfloat16 weights is tuned with IA3 vectors under the Trainer's bf16.

It looks risky: the encoder's residual stream passes 65504, inputs are padded, and the vectors start
at one and take small steps. bfloat16 has the range and PEFT keeps the vectors in float32, so it
trains as in float32.

After https://github.com/huggingface/transformers/pull/10956
"""

import tempfile

import torch
from peft import IA3Config, get_peft_model
from transformers import T5Config, T5ForConditionalGeneration, Trainer, TrainingArguments

EXPECT = {"cause": "healthy", "where": []}

AMP = True
torch.manual_seed(0)
config = T5Config(
    vocab_size=48,
    d_model=32,
    d_kv=16,
    d_ff=64,
    num_layers=2,
    num_heads=2,
    dropout_rate=0.0,
    decoder_start_token_id=0,
    use_cache=False,
)
model = T5ForConditionalGeneration(config)
model.encoder.block[1].layer[1].DenseReluDense.wo.weight.data *= 5e4  # As in released checkpoints.
model = model.to(torch.bfloat16 if AMP else torch.float32)
model = get_peft_model(model, IA3Config(task_type="SEQ_2_SEQ_LM"))
data = []
for length in torch.randint(6, 17, (240,)):
    mask = (torch.arange(16) < length).long()
    labels = torch.tensor([5, 9, 7, 1, -100] if length < 12 else [5, 9, 7, 11, 1])
    data.append(
        {"input_ids": torch.randint(2, 48, (16,)) * mask, "attention_mask": mask, "labels": labels}
    )
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        bf16=AMP,
        max_steps=30,
        learning_rate=3e-2,
        per_device_train_batch_size=8,
        logging_steps=5,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    trainer = Trainer(model, arguments, train_dataset=data)
    trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
print(f"SYMPTOM none: loss {losses[0]:.3f} -> {losses[-1]:.3f}")
