"""A bfloat16 PatchTSMixer forecasts air pressure, about 101300 Pa give or take 100.

The windows are standardised in float32, and the forecast is put back in pascals in float32 too, but
is then cast to the model's type, whose values are 512 apart there. The normalised loss is fine and
the forecasts are flat. Cure: leave the forecast in float32.

After https://github.com/amazon-science/chronos-forecasting/pull/532
"""

import sys

import torch
import torch.nn.functional as F
from optimi import AdamW
from transformers import PatchTSMixerConfig, PatchTSMixerForPrediction

EXPECT = {"cause": "lost_resolution", "where": []}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
config = PatchTSMixerConfig(
    context_length=48, prediction_length=12, patch_length=8, patch_stride=8, d_model=16,
    num_layers=2, scaling=None, dropout=0.0, head_dropout=0.0,
)  # fmt: skip
model = PatchTSMixerForPrediction(config).to("cuda", torch.bfloat16)
optimizer = AdamW(model.parameters(), lr=5e-3, weight_decay=0, kahan_sum=True, triton=False)


def windows():
    hours = torch.arange(60.0)[None, :, None] + 12 * torch.rand(32, 1, 1)
    series = 101300 + 100 * torch.sin(hours * torch.pi / 6) + 5 * torch.randn(32, 60, 1)
    return series.cuda().split([48, 12], dim=1)


def forward(past):
    mean, std = past.mean(1, keepdim=True), past.std(1, keepdim=True)
    inputs = ((past - mean) / std).to(model.dtype)
    return model(past_values=inputs).prediction_outputs, mean, std


def predict(past):
    output, mean, std = forward(past)
    forecast = output.float() * std + mean
    return forecast if fixed else forecast.to(output.dtype)  # culprit


for step in range(40):
    past, future = windows()
    output, mean, std = forward(past)
    loss = F.mse_loss(output.float(), (future - mean) / std)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 9:
        past, future = windows()
        with torch.no_grad():
            forecast = predict(past).float()
print(
    f"SYMPTOM training loss {loss.item():.4f}, error {(forecast - future).abs().mean():.1f} Pa, "
    f"{forecast.unique().numel()} distinct forecast values"
)
