"""A box regressor is trained under fp16 autocast with the CIoU loss, in pixels of 1920-wide frames.

The areas are far beyond float16's range and the scaler may skip early steps, but the boxes are
decoded and compared in float32, so it trains as it does in float32.

After https://github.com/Megvii-BaseDetection/YOLOX/issues/1565
"""

import torch
from torch import nn
from torchvision.ops import box_convert, complete_box_iou_loss

EXPECT = {"cause": "healthy", "where": []}

torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(1, 8, 4, 4), nn.BatchNorm2d(8), nn.SiLU(), nn.Flatten(), nn.Linear(288, 4)
).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
scaler = torch.amp.GradScaler("cuda")
grid = (torch.arange(24) + 0.5) * 80
losses = []
for _step in range(50):
    centres, sizes = 600 + 720 * torch.rand(32, 2), 400 + 700 * torch.rand(32, 2)
    inside = (grid - centres[..., None]).abs() < sizes[..., None] / 2
    thumbnails = (inside[:, 0, None] & inside[:, 1, :, None])[:, None].float().cuda()
    truth = box_convert(torch.cat([centres, sizes], 1), "cxcywh", "xyxy").cuda()
    with torch.autocast("cuda", dtype=torch.float16):
        raw = model(thumbnails)
    boxes = box_convert(1920 * raw.float().sigmoid(), "cxcywh", "xyxy")
    loss = complete_box_iou_loss(boxes, truth, reduction="mean")
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    losses.append(loss.item())
print(f"SYMPTOM none: loss {losses[0]:.3f} -> {sum(losses[-10:]) / 10:.3f}")
