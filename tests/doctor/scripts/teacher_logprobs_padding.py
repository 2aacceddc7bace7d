"""A GPT-2 student is distilled with Trainer in bfloat16 from token log-probabilities that a teacher
server returned.

The collator pads the shorter completions' log-probabilities with -inf. The loss masks those
places, and looks fine, but the gradient through them is NaN and ruins the weights.
Cure: pad with a finite number.

After https://github.com/huggingface/trl/pull/5594
"""

import sys
import tempfile

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

EXPECT = {"cause": "bad_input or not_precision", "where": []}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
losses = []
rows = []
for length in torch.randint(10, 21, (160,)).tolist():
    ids = 1 + (torch.randint(16, ()) + torch.arange(length)) % 16
    rows.append({"ids": ids, "teacher": -0.05 - 0.3 * torch.rand(length - 1)})


def collate(examples):
    ids = pad_sequence([e["ids"] for e in examples], batch_first=True)
    filler = -1.0 if fixed else float("-inf")  # culprit
    teacher = pad_sequence([e["teacher"] for e in examples], True, filler)  # culprit
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "teacher": teacher}


class Distiller(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        ids, mask, teacher = inputs["input_ids"], inputs["attention_mask"], inputs["teacher"]
        logprobs = model(ids, attention_mask=mask).logits[:, :-1].float().log_softmax(-1)
        student = logprobs.gather(-1, ids[:, 1:, None])[..., 0]
        # Reverse KL over two buckets: the sampled token, and all the rest.
        token = student.exp() * (student - teacher)  # culprit
        rest = -student.expm1() * (torch.log1p(-student.exp()) - torch.log1p(-teacher.exp()))
        loss = (token + rest)[mask[:, 1:].bool()].mean()
        losses.append(loss.item())
        return loss


config = GPT2Config(vocab_size=32, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=8,
        num_train_epochs=1,
        learning_rate=1e-2,
        bf16=True,
        remove_unused_columns=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    Distiller(model, arguments, train_dataset=rows, data_collator=collate).train()
bad = sum(not p.isfinite().all() for p in model.parameters())
print(f"SYMPTOM loss {losses[0]:.3f} -> {losses[-1]:.3f}, {bad} non-finite parameter tensors")
