"""A depth network under float16 autocast has a NaN loss and skips every step, although its
outputs are finite and invalid pixels are multiplied by zero."""

from collections import OrderedDict

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "",
    "cause": "bad_input",
    "fix": (
        "Fill the holes in the depth maps when loading them, because NaN times zero is still NaN."
    ),
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    layers = OrderedDict(
        down=nn.Conv2d(3, 4, 2, stride=2),
        act=nn.SiLU(),
        up=nn.ConvTranspose2d(4, 1, 2, stride=2),
    )
    model = nn.Sequential(layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, amsgrad=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    images, depth = torch.randn(4, 3, 8, 8), 1 + torch.rand(4, 1, 8, 8)
    depth[1, 0, 2:4, 5] = float("nan")
    valid = depth.isfinite()
    if fixed:
        depth = depth.nan_to_num(0.0)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = ((model(images) - depth).abs() * valid).sum() / valid.sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
