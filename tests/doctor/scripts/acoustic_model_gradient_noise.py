"""A Wav2Vec2 frame classifier is trained with float16 autocast, by an updater that adds gradient
noise and clips the global norm.

Both act on gradients that still carry the loss scale. They are clipped to 5 and then divided by the
scale, so SGD hardly moves. Cure: unscale first.

After https://github.com/rwth-i6/returnn/issues/1590
"""

import sys

import torch
import torch.nn.functional as F
from transformers import Wav2Vec2Config, Wav2Vec2ForAudioFrameClassification

EXPECT = {"cause": "scaler_misuse", "where": ["clip_grad"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


class Updater:
    def __init__(self, model):
        self.parameters = list(model.parameters())
        self.optimizer = torch.optim.SGD(self.parameters, lr=0.05, momentum=0.9)
        self.scaler = torch.amp.GradScaler("cuda", init_scale=4096)

    def step(self, loss):
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        if fixed:
            self.scaler.unscale_(self.optimizer)
        for p in self.parameters:
            if p.grad is not None:
                p.grad.add_(torch.randn_like(p), alpha=1e-4)  # culprit
        torch.nn.utils.clip_grad_norm_(self.parameters, 5.0)  # culprit
        self.scaler.step(self.optimizer)
        self.scaler.update()


config = Wav2Vec2Config(
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    conv_dim=(16, 16),
    conv_kernel=(10, 4),
    conv_stride=(5, 4),
    num_conv_pos_embeddings=8,
    num_conv_pos_embedding_groups=2,
    feat_extract_norm="layer",
    do_stable_layer_norm=True,
    mask_time_prob=0.0,
    layerdrop=0.0,
    num_labels=4,
)
model = Wav2Vec2ForAudioFrameClassification(config).to("cuda")
updater = Updater(model)
losses = []
for _ in range(25):
    phone = torch.randint(4, (8,))
    wave = torch.sin((0.3 + 0.6 * phone[:, None]) * torch.arange(400) + 6 * torch.rand(8, 1))
    wave = (wave + 0.1 * torch.randn(8, 400)).to("cuda")
    with torch.autocast("cuda", dtype=torch.float16):
        logits = model(wave).logits
        loss = F.cross_entropy(
            logits.flatten(0, 1), phone.to("cuda").repeat_interleave(logits.shape[1])
        )
    updater.step(loss)
    losses.append(loss.item())
print(f"SYMPTOM loss {losses[0]:.3f} -> {losses[-1]:.3f}")
