"""GPT-2 is tuned by group-relative policy gradients under bfloat16 autocast, with an entropy bonus
that is switched on after a short warm-up.

The logits went through the sampler's top-k filter, so most log-probabilities are -inf, and the
entropy's p * log p is 0 * -inf in any precision. Cure: zero those log-probabilities before the
product.

After https://github.com/huggingface/trl/pull/7263
"""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, TopKLogitsWarper

EXPECT = {"cause": "not_precision", "where": []}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


def entropy_of(logp):
    finite = logp.masked_fill(logp.isneginf(), 0) if fixed else logp  # culprit
    return -(logp.exp() * finite).sum(-1)  # culprit


config = GPT2Config(
    vocab_size=48,
    n_embd=32,
    n_layer=2,
    n_head=2,
    n_positions=16,
    bos_token_id=0,
    eos_token_id=0,
    resid_pdrop=0.0,
    embd_pdrop=0.0,
    attn_pdrop=0.0,
    use_cache=False,
)
model = GPT2LMHeadModel(config).to("cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
top_k = TopKLogitsWarper(20)
losses, rewards = [], []
for step in range(20):
    prompts = torch.randint(48, (4, 6), device="cuda")
    with torch.autocast("cuda", dtype=torch.bfloat16):
        logits = model(prompts).logits[:, -1]
    logp = top_k(prompts, logits.float()).log_softmax(-1)
    answers = torch.multinomial(logp.detach().exp(), 32, replacement=True)
    reward = (answers < 12).float()
    advantage = (reward - reward.mean(1, keepdim=True)) / (reward.std(1, keepdim=True) + 1e-4)
    loss = -(advantage * logp.gather(1, answers)).mean()
    if step >= 5:
        loss = loss - 0.01 * entropy_of(logp).mean()
    losses.append(loss.item())
    rewards.append(reward.mean().item())
    if not loss.isfinite():
        break
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"SYMPTOM loss {losses[-1]:.3f} at step {step}, reward {rewards[0]:.2f} -> {rewards[-1]:.2f}")
