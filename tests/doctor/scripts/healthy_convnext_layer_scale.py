"""A ConvNeXt classifies microscope tiles given as raw 12-bit counts, under float16 autocast.

The stem's outputs are in the thousands and the layer scales start at 1e-6, below float16's normal
range. The stem's norm and the float32 weights absorb both, and it trains as in float32.

After https://github.com/facebookresearch/ConvNeXt-V2/issues/66
"""

import torch
import torch.nn.functional as F
from timm.models.convnext import ConvNeXt

EXPECT = {"cause": "healthy", "where": []}

torch.manual_seed(0)
model = ConvNeXt(
    depths=(1, 1, 1, 1), dims=(16, 16, 32, 32), num_classes=3, ls_init_value=1e-6, kernel_sizes=3
)
model.cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.05)
scaler = torch.amp.GradScaler("cuda")
losses = []
for _ in range(50):
    labels = torch.randint(3, (16,))
    tiles = (3500 * torch.rand(16, 3, 32, 32) + 595 * F.one_hot(labels, 3)[..., None, None]).round()
    with torch.autocast("cuda", dtype=torch.float16):
        loss = F.cross_entropy(model(tiles.cuda()), labels.cuda(), label_smoothing=0.1)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    losses.append(loss.item())
print(
    f"SYMPTOM none: loss {losses[0]:.3f} -> {sum(losses[-10:]) / 10:.3f}, scale "
    f"{scaler.get_scale():.0f}"
)
