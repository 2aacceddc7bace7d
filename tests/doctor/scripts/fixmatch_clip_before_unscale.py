"""A small ResNet is trained with FixMatch, SGD and fp16 autocast.

The gradients are clipped while they still carry the loss scale and are divided by it afterwards,
so the steps are thousands of times too short. Cure: unscale before clipping.

After https://github.com/TorchSSL/TorchSSL/pull/59
"""

import sys

import torch
import torch.nn.functional as F
from timm.models.resnet import BasicBlock, ResNet

EXPECT = {"cause": "scaler_misuse", "where": ["clip_grad"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
model = ResNet(
    BasicBlock, (1, 1, 1, 1), channels=(8, 8, 16, 16), stem_width=8, stem_type="deep", num_classes=3
).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, nesterov=True)
scaler = torch.amp.GradScaler("cuda", init_scale=4096)


def images(n):
    labels = torch.randint(3, (n,))
    return (torch.randn(n, 3, 32, 32) + F.one_hot(labels, 3)[..., None, None]).cuda(), labels.cuda()


losses = []
for _step in range(20):
    (labelled, labels), (weak, _) = images(16), images(8)
    strong = weak.flip(-1) + 0.3 * torch.randn_like(weak)
    with torch.autocast("cuda", dtype=torch.float16):
        known, on_weak, on_strong = model(torch.cat([labelled, weak, strong])).split([16, 8, 8])
        confidence, guess = on_weak.detach().softmax(1).max(1)
        supervised = F.cross_entropy(known, labels)
        agreement = F.cross_entropy(on_strong, guess, reduction="none") * (confidence > 0.95)
    optimizer.zero_grad()
    scaler.scale(supervised + agreement.mean()).backward()
    if fixed:
        scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # culprit
    scaler.step(optimizer)
    scaler.update()
    losses.append(supervised.item())
print(f"SYMPTOM supervised loss {sum(losses[:5]) / 5:.3f} -> {sum(losses[-5:]) / 5:.3f}")
