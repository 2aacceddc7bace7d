"""An Accelerate loop with accumulation clips after every micro-batch.

RuntimeError: unscale_() has already been called. Cure: clip only when sync_gradients is true.

After https://github.com/huggingface/accelerate/issues/641
"""

import sys

import torch
from accelerate import Accelerator
from transformers import DistilBertConfig, DistilBertForSequenceClassification

EXPECT = {"cause": "scaler_misuse", "where": ["unscale", "clip_grad_norm"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
accelerator = Accelerator(mixed_precision="fp16", gradient_accumulation_steps=2)
model = DistilBertForSequenceClassification(
    DistilBertConfig(vocab_size=64, dim=32, hidden_dim=64, n_layers=1, n_heads=2)
)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=2e-3))
done = 0
try:
    for _ in range(30):
        labels = torch.randint(2, (8,)).cuda()
        with accelerator.accumulate(model):
            accelerator.backward(
                model(
                    input_ids=torch.randint(1, 20, (8, 10)).cuda() + 20 * labels[:, None],
                    labels=labels,
                ).loss
            )
            if accelerator.sync_gradients or not fixed:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)  # culprit
            optimizer.step()
            optimizer.zero_grad()
        done += 1
finally:
    print("SYMPTOM batches completed:", done, "of 30")
