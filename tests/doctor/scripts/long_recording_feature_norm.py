"""A float16 Conformer transcribes recordings, normalising each log-mel band over its valid frames.

Short clips are fine. In a long call the sum over time passes float16's range, so the band means
are infinite and all the logits are NaN. Cure: normalise in float32 and cast afterwards.

After https://github.com/vadimkantorov/convasr/pull/73
"""

import sys

import torch
from transformers import Wav2Vec2BertConfig, Wav2Vec2BertForCTC

EXPECT = {"cause": "overflow", "where": ["normalize"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


class MaskedFeatureNorm(torch.nn.Module):
    def forward(self, x, mask):
        count = mask.sum(1, keepdim=True)
        mean = (x * mask).sum(1, keepdim=True) / count  # culprit
        centred = (x - mean) * mask
        variance = (centred * centred).sum(1, keepdim=True) / count
        return centred / (variance + 1e-5).sqrt()


class Recognizer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.normalize = MaskedFeatureNorm()
        self.acoustic = Wav2Vec2BertForCTC(
            Wav2Vec2BertConfig(
                vocab_size=32,
                hidden_size=32,
                num_hidden_layers=1,
                num_attention_heads=2,
                intermediate_size=64,
                feature_projection_input_dim=320,
                conv_depthwise_kernel_size=7,
            )
        )

    def forward(self, features, mask):
        x = self.normalize(features.float() if fixed else features, mask[..., None])  # culprit
        stacked = x.to(features.dtype).reshape(len(x), -1, 320)  # 16 frames to one position
        return self.acoustic(stacked, attention_mask=mask[:, ::16].long()).logits


model = Recognizer().to("cuda").half().eval()
report = []
for frames in (480, 1600, 3200, 8000):  # 100 frames a second
    logmel = torch.linspace(-5, -12, 20) + 1.5 * torch.randn(2, frames, 20)
    mask = torch.arange(frames) < torch.tensor([[frames], [frames * 9 // 10]])
    with torch.no_grad():
        logits = model(logmel.to("cuda").half(), mask.to("cuda"))
    report.append(f"{frames // 100} s: {logits.isnan().float().mean():.0%}")
print("SYMPTOM NaN logits by length, " + ", ".join(report))
