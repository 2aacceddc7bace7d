"""PatchTST forecasts one-second returns, about 0.3 basis points each, under fp16 autocast. It
trains in basis points; validation goes back to plain returns and reports their correlation.

The squared deviations, about 1e-9, are 0 in float16, so the correlation is not finite although
the model has learned. Cure: compute it in float32.

After https://github.com/Lightning-AI/torchmetrics/issues/1922
"""

import sys

import torch
import torch.nn.functional as F
from transformers import PatchTSTConfig, PatchTSTForRegression

EXPECT = {"cause": "underflow", "where": []}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


def windows(n):
    series = [0.3 * torch.randn(n)]
    for _ in range(32):
        series.append(0.9 * series[-1] + 0.13 * torch.randn(n))
    series = torch.stack(series, 1).to("cuda")
    return series[:, :-1, None], series[:, -1]


def correlation(a, b):
    a, b = a - a.mean(), b - b.mean()
    covariance = (a * b).sum()  # culprit
    return covariance / ((a * a).sum().sqrt() * (b * b).sum().sqrt())  # culprit


config = PatchTSTConfig(
    context_length=32,
    patch_length=8,
    patch_stride=8,
    d_model=16,
    ffn_dim=32,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_targets=1,
    loss="mse",
    scaling=None,
    norm_type="layernorm",
)
model = PatchTSTForRegression(config).to("cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cuda", init_scale=4096)
losses = []
for _ in range(22):
    past, future = windows(128)
    with torch.autocast("cuda", dtype=torch.float16):
        loss = F.mse_loss(model(past).regression_outputs[:, 0], future)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    losses.append(loss.item())

past, future = windows(512)
with torch.no_grad(), torch.autocast("cuda", dtype=torch.float16):
    forecast = model.eval()(past).regression_outputs[:, 0]
if fixed:
    forecast = forecast.float()
forecast, realised = forecast * 1e-4, future.type_as(forecast) * 1e-4  # culprit
print(
    f"SYMPTOM loss {losses[0]:.4f} -> {losses[-1]:.4f}, correlation "
    f"{correlation(forecast, realised):.3f}"
)
