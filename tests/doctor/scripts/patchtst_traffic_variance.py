"""A PatchTST is trained in float32 on hourly vehicle counts and then served in float16.

Its instance normalisation sums squared deviations in the model's type. On busy roads the
variance passes 65504, and their forecasts are not finite. Cure: serve float32 weights and inputs
under autocast, so that the statistics stay in float32.

After https://github.com/tensorflow/tensorflow/issues/47156
"""

import sys

import torch
from transformers import PatchTSTConfig, PatchTSTForPrediction

EXPECT = {"cause": "overflow", "where": ["model.scaler"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


def roads(n):
    level = 10 ** (1 + 2.3 * torch.rand(n, 1, 1))
    hours = torch.arange(60)[None, :, None] + torch.randint(24, (n, 1, 1))
    counts = level * (1 + 0.6 * torch.sin(hours * torch.pi / 12) + 0.03 * torch.randn(n, 60, 1))
    return counts[:, :48].cuda(), counts[:, 48:].cuda()


config = PatchTSTConfig(
    context_length=48,
    prediction_length=12,
    patch_length=8,
    patch_stride=8,
    d_model=16,
    ffn_dim=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    scaling="std",
    loss="mse",
    pooling_type=None,
)
model = PatchTSTForPrediction(config).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
for _step in range(15):
    past, future = roads(32)
    loss = model(past_values=past, future_values=future).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

past, future = roads(64)
model.eval()
if not fixed:
    model, past = model.half(), past.half()  # culprit
with torch.no_grad(), torch.autocast("cuda", dtype=torch.float16, enabled=fixed):
    forecast = model(past_values=past).prediction_outputs.float()
bad = (~forecast.isfinite()).flatten(1).any(1).sum().item()
error = ((forecast - future).abs() / future).mean()
print(f"SYMPTOM {bad} of 64 roads have no finite forecast, relative error {error:.3f}")
