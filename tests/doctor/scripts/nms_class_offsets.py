"""A detector's head refines clusters of candidate boxes under autocast, and batched_nms prunes
them.

batched_nms keeps classes apart by adding class * 640 or so to the float16 coordinates. Near
50000 those are 32 pixels apart, so small boxes collapse or shift and duplicates survive. Cure:
hand it float32 boxes.

After https://github.com/MultimediaTechLab/YOLO/pull/234
"""

import sys

import torch
from torch import nn
from torchvision.ops import batched_nms, box_convert

EXPECT = {"cause": "lost_resolution", "where": ["torchvision/ops/boxes.py"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
OBJECTS, CANDIDATES = 40, 8


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower = nn.Sequential(nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 5))

    def forward(self, features, anchors):
        output = self.tower(features)
        boxes = box_convert(anchors.to(output.dtype), "cxcywh", "xyxy") + 2 * output[:, :4]
        return boxes, output[:, 4].sigmoid()


head = Head().cuda().eval()
grid = torch.cartesian_prod(torch.arange(40.0, 640, 64), torch.arange(40.0, 640, 64))
kept = 0
for _ in range(6):
    centres = grid[torch.randperm(len(grid))[:OBJECTS]]
    objects = torch.cat([centres, 12 + 20 * torch.rand(OBJECTS, 2)], dim=1)
    anchors = objects.repeat_interleave(CANDIDATES, 0).cuda()
    classes = torch.randint(80, (OBJECTS,)).repeat_interleave(CANDIDATES).cuda()
    with torch.no_grad(), torch.autocast("cuda", dtype=torch.float16):
        boxes, scores = head(torch.randn(len(anchors), 32).cuda(), anchors)
        if fixed:
            boxes, scores = boxes.float(), scores.float()
        keep = batched_nms(boxes, scores, classes, iou_threshold=0.5)  # culprit
    kept += len(keep)
print(f"SYMPTOM {kept} detections for {6 * OBJECTS} objects")
