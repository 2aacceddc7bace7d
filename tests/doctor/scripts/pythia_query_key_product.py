"""A small GPT-NeoX, whose last layer has large queries and keys as small Pythia checkpoints do, is
fine-tuned with LoRA under the Trainer's fp16 and eager attention.

The product of queries and keys passes 65504 before it is scaled, so the loss is NaN and every step
is skipped. Cure: SDPA attention, which keeps the scores in float32.

After https://github.com/huggingface/transformers/pull/30199
"""

import sys
import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM, Trainer, TrainingArguments

EXPECT = {"cause": "overflow", "where": ["layers.2.attention", "matmul", "bmm"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
config = GPTNeoXConfig(
    vocab_size=64,
    hidden_size=64,
    num_hidden_layers=3,
    num_attention_heads=2,
    intermediate_size=128,
    initializer_range=0.08,
    use_cache=False,
)
config._attn_implementation = "sdpa" if fixed else "eager"  # culprit
model = GPTNeoXForCausalLM(config)
with torch.no_grad():  # Stands for the checkpoint: outlier channels in the query and key biases.
    bias = model.gpt_neox.layers[2].attention.query_key_value.bias.view(2, 3, 32)
    bias[:, :2, -4:] = 135 + 5 * torch.randn(2, 2, 4)
model = get_peft_model(model, LoraConfig(r=8, target_modules=["dense_h_to_4h", "dense_4h_to_h"]))
tokens = (torch.randint(16, (160, 1)) + torch.arange(24)) % 16
data = [{"input_ids": row, "labels": row} for row in tokens]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        fp16=True,
        max_steps=20,
        learning_rate=1e-2,
        per_device_train_batch_size=8,
        logging_steps=1,
        logging_nan_inf_filter=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    trainer = Trainer(model, arguments, train_dataset=data)
    trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
scale = trainer.accelerator.scaler.get_scale()
print(f"SYMPTOM loss {losses[0]:.3f} -> {losses[-1]:.3f}, loss scale {scale:g}")
