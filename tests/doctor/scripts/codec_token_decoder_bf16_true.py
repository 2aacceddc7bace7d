"""A decoder over audio codec tokens is fully fine-tuned with Fabric's bf16-true and AdamW at 1e-5.

Most updates are below half a step of the bfloat16 weights, so the loss falls far more slowly than
with float32 weights. Cure: bf16-mixed.

After https://github.com/meta-pytorch/torchtune/issues/2254
"""

import sys

import torch
from lightning.fabric import Fabric
from transformers import Olmo2Config, Olmo2ForCausalLM

EXPECT = {"cause": "lost_update", "where": ["AdamW", "optim/adam"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
fabric = Fabric(
    accelerator="cuda", devices=1, precision="bf16-mixed" if fixed else "bf16-true"
)  # culprit
config = Olmo2Config(
    vocab_size=128,
    hidden_size=96,
    intermediate_size=192,
    num_hidden_layers=2,
    num_attention_heads=4,
    initializer_range=0.04,
    eos_token_id=2,
    use_cache=False,
)
model = fabric.setup_module(Olmo2ForCausalLM(config))
optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=1e-5))  # culprit
start = [p.detach().clone() for p in model.parameters()]
riff = torch.randint(3, 128, (12,))
clips = fabric.to_device(riff[(torch.randint(12, (21, 2, 1)) + torch.arange(24)) % 12])


@torch.no_grad()
def validate():
    return model(input_ids=clips[-1], labels=clips[-1]).loss.item()


before = validate()
for codes in clips[:-1]:
    fabric.backward(model(input_ids=codes, labels=codes).loss)
    optimizer.step()  # culprit
    optimizer.zero_grad()
same = (
    torch.cat([(p == q).flatten() for p, q in zip(model.parameters(), start, strict=False)])
    .float()
    .mean()
)
print(
    f"SYMPTOM validation loss {before:.3f} -> {validate():.3f}, {same:.0%} of weights never moved"
)
