"""A half-precision rain model returns NaN for some tiles, and the cast gets the blame. Those
tiles mark pixels outside radar coverage as infinite."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "",
    "cause": "bad_input",
    "fix": "Fill the no-data pixels before the model sees them.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one inference step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("conv", nn.Conv2d(1, 4, 3))
    model.add_module("norm", nn.GroupNorm(2, 4))
    model.add_module("out", nn.Conv2d(4, 1, 1))
    model.half().eval()
    tiles = torch.rand(4, 1, 10, 10).half()
    tiles[2, 0, :2, :3] = float("inf")
    if fixed:
        tiles = tiles.nan_to_num(posinf=0.0)

    def step():
        with torch.no_grad():
            return model(tiles).float().mean()

    return model, None, step


STEPS = 2


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss).all() for loss in losses)
