"""A small Llama is aligned by DPO with Trainer, after being loaded in float16.

AdamW keeps its state in float16 too, where squared gradients and eps are zero. The first update
divides by zero, and from the second step Trainer's NaN filter logs a loss of 0.
Cure: load the policy in float32.

After https://github.com/huggingface/smol-course/issues/61
"""

import copy
import sys
import tempfile

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments

EXPECT = {"cause": "underflow", "where": ["optim/adam", "AdamW", "addcdiv"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=96,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    tie_word_embeddings=True,
    use_cache=False,
)
policy = AutoModelForCausalLM.from_config(
    config, dtype=torch.float32 if fixed else torch.float16
)  # culprit
reference = copy.deepcopy(policy).to("cuda").eval().requires_grad_(False)


def reply_logp(model, ids):
    logp = model(ids).logits[:, 3:-1].float().log_softmax(-1)
    return logp.gather(-1, ids[:, 4:, None]).sum((1, 2))


class PreferenceTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        ids = torch.cat([inputs["chosen"], inputs["rejected"]])
        chosen, rejected = (reply_logp(model, ids) - reply_logp(reference, ids)).chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


data = [
    {
        "chosen": torch.cat([p, torch.randint(0, 48, (10,))]),
        "rejected": torch.cat([p, torch.randint(48, 96, (10,))]),
    }
    for p in torch.randint(96, (128, 4))
]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=16,
        per_device_train_batch_size=8,
        learning_rate=2e-3,
        optim="adamw_torch",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        remove_unused_columns=False,
        dataloader_pin_memory=False,
    )
    trainer = PreferenceTrainer(policy, arguments, train_dataset=data)
    trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
bad = sum((~p.isfinite()).sum().item() for p in policy.parameters())
print(
    f"SYMPTOM logged loss {losses[0]:.3f}, {losses[1]:.3f} ... "
    f"{losses[-1]:.3f}, {bad} weights not finite"
)
