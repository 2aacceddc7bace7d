"""timm's EfficientViT trains under fp16 autocast.

Its ReLU linear attention divides sums over all pixels by a sum that can be 0, and the scaler skips
a few steps. timm does that part in float32 with eps 1e-5, so nothing goes wrong and no cure is
needed: it learns as in float32.

After https://github.com/mit-han-lab/efficientvit/issues/15
"""

import torch
import torch.nn.functional as F
from timm.models.efficientvit_mit import EfficientVit

EXPECT = {"cause": "healthy", "where": []}

torch.manual_seed(0)
model = EfficientVit(
    widths=(8, 8, 16, 16, 16),
    depths=(1, 1, 1, 1, 1),
    head_dim=8,
    head_widths=(32, 32),
    num_classes=3,
).to("cuda")
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
scaler = torch.amp.GradScaler("cuda")
losses = []
for _ in range(50):
    labels = torch.randint(3, (12,), device="cuda")
    images = torch.randn(12, 3, 64, 64, device="cuda") + 2 * F.one_hot(labels, 3)[..., None, None]
    with torch.autocast("cuda", dtype=torch.float16):
        loss = F.cross_entropy(model(images), labels)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    losses.append(loss.item())
print(
    f"SYMPTOM none: loss {losses[0]:.3f} -> {sum(losses[-10:]) / 10:.3f}, scale "
    f"{scaler.get_scale():g}"
)
