"""A PatchTST forecaster for air pressure is trained in float32 and served in bfloat16.

The server casts the raw context to the model's type before the model scales it. Near 1013 hPa
bfloat16 moves in steps of 4, so the daily wave of about 1 hPa becomes a flat line or a square
wave. Cure: centre the context in float32 first, and add the level back in float32.

After https://github.com/TimeCopilot/timecopilot/issues/307
"""

import sys

import torch
from transformers import PatchTSTConfig, PatchTSTForPrediction

EXPECT = {"cause": "lost_resolution", "where": ["model.scaler"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


def stations(count):
    hours = torch.arange(60) + torch.randint(24, (count, 1))
    wave = (0.6 + 0.8 * torch.rand(count, 1)) * torch.sin(hours * torch.pi / 12)
    series = 1013 + 3 * torch.randn(count, 1) + wave + 0.05 * torch.randn(count, 60)
    return series[:, :48, None].cuda(), series[:, 48:, None].cuda()


config = PatchTSTConfig(
    context_length=48,
    prediction_length=12,
    patch_length=8,
    patch_stride=8,
    d_model=32,
    ffn_dim=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    norm_type="layernorm",
    pooling_type=None,
    loss="mse",
)
model = PatchTSTForPrediction(config).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for _ in range(22):
    past, future = stations(64)
    optimizer.zero_grad()
    model(past_values=past, future_values=future).loss.backward()
    optimizer.step()

past, future = stations(128)
with torch.no_grad():
    reference = model.eval()(past_values=past).prediction_outputs
    model.to(torch.bfloat16)  # culprit
    level = past.mean(1, keepdim=True) if fixed else 0.0
    context = (past - level).to(model.dtype)  # culprit
    forecast = model(past_values=context).prediction_outputs.float() + level
errors = [(p - future).abs().mean() for p in (reference, forecast)]
print(f"SYMPTOM MAE {errors[0]:.3f} hPa in float32, {errors[1]:.3f} hPa as served")
