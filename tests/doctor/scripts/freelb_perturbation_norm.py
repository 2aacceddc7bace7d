"""LoRA adapters on a frozen float16 RoBERTa are trained with FreeLB's adversarial embeddings.

The ascent step divides each token's gradient by its norm, floored at 1e-8. That floor is zero in
float16 and padding has no gradient, so the perturbation and the adversarial loss are NaN and no
step is taken. Cure: normalise in float32.

After https://github.com/zhuchen03/FreeLB/issues/8
"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import RobertaConfig, RobertaForSequenceClassification

EXPECT = {"cause": "underflow", "where": []}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
config = RobertaConfig(
    vocab_size=64,
    hidden_size=32,
    num_hidden_layers=2,
    num_attention_heads=2,
    intermediate_size=64,
    initializer_range=0.1,
    hidden_dropout_prob=0.0,
    attention_probs_dropout_prob=0.0,
)
base = RobertaForSequenceClassification(config).half()
model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", target_modules=["query", "value"]))
model.to("cuda")
trainable = [p for p in model.parameters() if p.requires_grad]
for p in trainable:
    p.data = p.data.float()
optimizer = torch.optim.AdamW(trainable, lr=5e-3)
scaler = torch.amp.GradScaler("cuda", init_scale=1024)
losses = []
for _ in range(24):
    labels = torch.randint(2, (16,), device="cuda")
    ids = torch.randint(4, 16, (16, 12), device="cuda") + 12 * labels[:, None]
    mask = torch.arange(12, device="cuda") < torch.randint(6, 13, (16, 1), device="cuda")
    ids[:, 0] = config.bos_token_id
    embeds = model.get_input_embeddings()(ids.masked_fill(~mask, config.pad_token_id))
    delta = torch.zeros_like(embeds)
    for ascent in range(2):
        delta.requires_grad_()
        with torch.autocast("cuda", dtype=torch.float16):
            loss = model(inputs_embeds=embeds + delta, attention_mask=mask, labels=labels).loss
        scaler.scale(loss / 2).backward()
        if ascent == 0:
            grad = delta.grad.float() if fixed else delta.grad  # culprit
            norm = grad.norm(dim=-1, keepdim=True).clamp(min=1e-8)  # culprit
            delta = (delta + 0.03 * grad / norm).to(embeds.dtype).detach()  # culprit
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    losses.append(loss.item())
print(f"SYMPTOM adversarial loss {losses[0]:.3f} -> {losses[-1]:.3f}, scale {scaler.get_scale():g}")
