"""A Mamba-2 language model is trained with the Trainer in bf16 mixed precision.

It looks risky: its scan exponentiates segment sums that are -inf above the diagonal, and long
decays round to zero. Nothing goes wrong, and it learns as in float32.

After https://github.com/state-spaces/mamba/issues/520
"""

import tempfile

import torch
from transformers import Mamba2Config, Mamba2ForCausalLM, Trainer, TrainingArguments

EXPECT = {"cause": "healthy", "where": []}

torch.manual_seed(0)
config = Mamba2Config(
    vocab_size=64,
    hidden_size=32,
    num_hidden_layers=2,
    num_heads=4,
    head_dim=16,
    state_size=8,
    n_groups=1,
    chunk_size=16,
    use_cache=False,
)
model = Mamba2ForCausalLM(config)
texts = torch.randint(1, 3, (96, 40)).cumsum(1) % 60 + 4
data = [{"input_ids": ids, "labels": ids} for ids in texts]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        max_steps=24,
        learning_rate=1e-2,
        bf16=True,
        logging_steps=4,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    trainer = Trainer(model=model, args=arguments, train_dataset=data)
    trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
print(f"SYMPTOM none: loss {losses[0]:.3f} -> {losses[-1]:.3f}")
