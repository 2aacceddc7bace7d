"""An adapter turns retrieved knowledge-graph embeddings into prefix tokens for a frozen float16
Llama.

It trains under autocast. At inference there is none: the float32 prefix promotes the joined
embeddings to float32, and the first projection crashes. Cure: cast the prefix to the model's
type.

After https://github.com/zjukg/KoPA/issues/11
"""

import sys

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

EXPECT = {"cause": "dtype_error", "where": ["layers.0.self_attn.q_proj"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    initializer_range=0.15,
    pad_token_id=0,
)
llama = LlamaForCausalLM(config).half().to("cuda").requires_grad_(False)
graph = torch.randn(8, 24).to("cuda")
adapter = nn.Linear(24, 32).to("cuda")
question = torch.randint(3, 64, (1, 4)).expand(8, -1).to("cuda")
answers = torch.arange(10, 18).to("cuda")


def embed(entities):
    prefix = adapter(graph[entities])[:, None]  # culprit
    if fixed:
        prefix = prefix.to(llama.dtype)
    return torch.cat([prefix, llama.get_input_embeddings()(question)], 1)  # culprit


optimizer = torch.optim.AdamW(adapter.parameters(), 1e-2)
scaler = torch.amp.GradScaler("cuda", init_scale=1024)
entities = torch.arange(8).to("cuda")
losses = []
for _ in range(15):
    with torch.autocast("cuda", torch.float16):
        logits = llama(inputs_embeds=embed(entities)).logits[:, -1]
        loss = nn.functional.cross_entropy(logits, answers)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    losses.append(loss.item())
with torch.no_grad():
    output = llama.eval().generate(inputs_embeds=embed(entities), max_new_tokens=2)  # culprit
print(f"SYMPTOM loss {losses[0]:.3f} -> {losses[-1]:.3f}, {len(output)} answers generated")
