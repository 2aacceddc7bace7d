"""A Marian translation model is fine-tuned wholly in bfloat16 at a small learning rate.

Many single updates are below a bfloat16 step, but the optimizer's Kahan summation carries them
over, and the loss follows float32's. Nothing goes wrong and no cure is needed.

After https://github.com/eole-nlp/eole/pull/133
"""

import optimi
import torch
import torch.nn.functional as F
from transformers import MarianConfig, MarianMTModel

EXPECT = {"cause": "healthy", "where": []}

torch.manual_seed(0)
config = MarianConfig(
    vocab_size=64,
    decoder_vocab_size=64,
    d_model=64,
    encoder_layers=1,
    decoder_layers=1,
    encoder_attention_heads=2,
    decoder_attention_heads=2,
    encoder_ffn_dim=128,
    decoder_ffn_dim=128,
    max_position_embeddings=32,
    pad_token_id=0,
    decoder_start_token_id=0,
    eos_token_id=1,
    dropout=0.0,
    scale_embedding=True,
)
model = MarianMTModel(config).to("cuda", torch.bfloat16)
trainable = [p for p in model.parameters() if p.requires_grad]
optimizer = optimi.AdamW(trainable, lr=5e-5, weight_decay=0, kahan_sum=True, triton=False)
losses = []
for _ in range(60):
    source = 2 + (torch.randint(8, (16, 1)) + torch.arange(12)) % 8
    mask = torch.arange(12) < torch.randint(6, 13, (16, 1))
    labels = (source + 20).masked_fill(~mask, -100).to("cuda")
    logits = model(
        (source * mask).to("cuda"),
        attention_mask=mask.long().to("cuda"),
        decoder_input_ids=model.prepare_decoder_input_ids_from_labels(labels),
    ).logits
    loss = F.cross_entropy(logits.float().transpose(1, 2), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
print(f"SYMPTOM none, loss {losses[0]:.3f} -> {losses[-1]:.3f}")
