"""An OPT reward model, loaded in float16, is trained on preference pairs with the Trainer.

AdamW keeps its state in the weights' type, where the squared gradients and eps = 1e-8 both round
to zero. The first update divides by zero and the weights are NaN from then on. Cure: keep the
weights in float32 and ask for fp16 mixed precision.

After https://github.com/CambioML/pykoi/pull/69
"""

import sys
import tempfile

import torch
import torch.nn.functional as F
from transformers import OPTConfig, OPTForSequenceClassification, Trainer, TrainingArguments

EXPECT = {"cause": "underflow", "where": ["adam", "Adam", "addcdiv"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
config = OPTConfig(
    vocab_size=120,
    hidden_size=32,
    word_embed_proj_dim=32,
    ffn_dim=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    max_position_embeddings=32,
    num_labels=1,
)
model = OPTForSequenceClassification(config)
model = model.to(torch.float32 if fixed else torch.float16)  # culprit
pairs = [
    {"chosen": torch.randint(4, 60, (16,)), "rejected": torch.randint(60, 120, (16,))}
    for _ in range(160)
]
losses = []


class RewardTrainer(Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        margin = model(inputs["chosen"]).logits - model(inputs["rejected"]).logits
        loss = -F.logsigmoid(margin).mean()
        losses.append(loss.item())
        return loss


with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=8,
        max_steps=20,
        learning_rate=3e-3,
        fp16=fixed,
        optim="adamw_torch",
        remove_unused_columns=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    RewardTrainer(model=model, args=arguments, train_dataset=pairs).train()
broken = sum(not p.isfinite().all() for p in model.parameters())
print(f"SYMPTOM loss {losses[0]:.3f} -> {losses[-1]:.3f}, {broken} weight tensors not finite")
