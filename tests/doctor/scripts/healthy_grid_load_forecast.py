"""A PatchTST forecasts a power grid's load, in the millions of watts, under float16 autocast.

The inputs are far past float16's range and have gaps, but the model masks and standardises each
window in float32 before any layer sees it, and restores the level in float32. It trains as in
float32. Nothing needs a cure.

After https://github.com/amazon-science/chronos-forecasting/issues/193
"""

import torch
from transformers import PatchTSTConfig, PatchTSTForPrediction

EXPECT = {"cause": "healthy", "where": []}

torch.manual_seed(0)
config = PatchTSTConfig(
    num_input_channels=2, context_length=48, prediction_length=12, patch_length=8, patch_stride=8,
    d_model=16, ffn_dim=32, num_hidden_layers=2, num_attention_heads=2, scaling="std",
    pooling_type=None,
)  # fmt: skip
model = PatchTSTForPrediction(config).cuda().train()
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
scaler = torch.amp.GradScaler("cuda")
errors = []
for _ in range(40):
    hours = torch.arange(60.0)[None, :, None] + 24 * torch.rand(16, 1, 2)
    load = 4e6 + 5e5 * torch.sin(hours * torch.pi / 12) + 3e4 * torch.randn(16, 60, 2)
    past, future = load.cuda().split([48, 12], dim=1)
    observed = (torch.rand_like(past) > 0.05).float()
    past = torch.where(observed.bool(), past, past.median(1, keepdim=True).values)
    with torch.autocast("cuda", dtype=torch.float16):
        output = model(past_values=past, past_observed_mask=observed)
    loss = ((output.prediction_outputs - future) / output.scale).square().mean()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    errors.append((output.prediction_outputs - future).abs().mean().item())
print(f"SYMPTOM none: error {errors[0]:.0f} W -> {errors[-1]:.0f} W, last loss {loss.item():.4f}")
