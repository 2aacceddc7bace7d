"""A float16 model stops changing as soon as the schedule drops the learning rate for fine-
tuning, although its gradients are as large as before."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "conv.weight",
    "cause": "lost_update",
    "fix": (
        "Keep float32 weights under autocast, because the late steps are below half the "
        "float16 spacing."
    ),
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("conv", nn.Conv1d(4, 4, 3, bias=False))
    x, target = torch.randn(8, 4, 20), torch.randn(8, 4, 18)
    if not fixed:
        model, x = model.half(), x.half()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5)
    scaler = torch.amp.GradScaler("cpu", enabled=fixed, init_scale=1024.0)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2], gamma=1e-4)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16, enabled=fixed):
            loss = F.mse_loss(model(x).float(), target)
        model.previous = model.conv.weight.detach().clone()  # read by sick() only
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 8


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool((model.conv.weight == model.previous).float().mean() > 0.8)
