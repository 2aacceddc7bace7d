"""A contrastive text encoder under float16 autocast has a NaN loss whenever a caption is all
padding. In float32 the same batch trains."""

from collections import OrderedDict

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "unit",
    "cause": "underflow",
    "fix": (
        "Use an eps that float16 can hold, because the default of 1e-12 is zero and an empty "
        "caption gives 0 / 0."
    ),
}


class UnitLength(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.eps = 1e-2 if fixed else 1e-12

    def forward(self, x):
        return nn.functional.normalize(x, dim=-1, eps=self.eps)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    layers = OrderedDict(
        words=nn.EmbeddingBag(40, 16, padding_idx=0),
        project=nn.Linear(16, 8, bias=False),
        unit=UnitLength(fixed),
    )
    model = nn.Sequential(layers)
    optimizer = torch.optim.Adamax(model.parameters(), lr=1e-2)
    scaler = torch.amp.GradScaler("cpu", init_scale=128.0)
    captions = torch.randint(1, 40, (12, 5))
    captions[4] = 0
    pictures = nn.functional.normalize(torch.randn(12, 8), dim=-1)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            similarity = model(captions) @ pictures.T
            loss = nn.functional.cross_entropy(similarity / 0.5, torch.arange(12))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
