"""A float16 Mistral with LoRA adapters is distilled from a teacher by the Jensen-Shannon
divergence.

Rare tokens have probability zero in float16 under both models, and the floor of 1e-12 under
their mixture is zero as well. Its logarithm is -inf and the loss is NaN. Cure: float32 logits
in the loss.

After https://github.com/MakazhanAlpamys/Soup/issues/719
"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import MistralConfig, MistralForCausalLM

EXPECT = {"cause": "underflow", "where": ["clamp"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


def load():
    config = MistralConfig(
        vocab_size=256,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        use_cache=False,
    )
    model = MistralForCausalLM(config)
    model.lm_head.weight.data *= 30  # As peaked as a trained model.
    return model.half().to("cuda")


def jensen_shannon(student_logits, teacher_logits):
    if fixed:
        student_logits, teacher_logits = student_logits.float(), teacher_logits.float()
    log_p, log_q = student_logits.log_softmax(-1), teacher_logits.log_softmax(-1)
    p, q = log_p.exp(), log_q.exp()  # culprit
    log_m = (0.5 * (p + q)).clamp(min=1e-12).log()  # culprit
    return 0.5 * (p * (log_p - log_m) + q * (log_q - log_m)).sum(-1).mean()


teacher = load().eval()
student = get_peft_model(load(), LoraConfig(r=8, target_modules="all-linear"))
optimizer = torch.optim.AdamW([p for p in student.parameters() if p.requires_grad], 5e-3)
scaler = torch.amp.GradScaler("cuda", init_scale=1024)
losses = []
for tokens in torch.randint(12, (24, 8, 16)).to("cuda"):
    with torch.no_grad():
        target = teacher(tokens).logits
    loss = jensen_shannon(student(tokens).logits, target)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    losses.append(loss.item())
print(f"SYMPTOM divergence {losses[0]:.3f} -> {losses[-1]:.3f}, loss scale {scaler.get_scale():g}")
