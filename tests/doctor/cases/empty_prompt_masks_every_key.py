"""Under float16 autocast the cross-attention of a diffusion model gives NaN on one batch in
four, much like overflowing logits. Those batches hold a dropped, empty prompt."""

import itertools

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "cross",
    "cause": "not_precision",
    "fix": "Leave one key unmasked, because a softmax over only -inf is NaN in float32 too.",
}


class CrossAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(8, 8), nn.Linear(8, 8, bias=False)

    def forward(self, x, text, keep):
        scores = self.query(x) @ self.key(text).mT / 8**0.5
        return scores.masked_fill(~keep.unsqueeze(1), float("-inf")).softmax(-1) @ text


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.cross = CrossAttention()
        self.head = nn.Linear(8, 8)

    def forward(self, x, text, keep):
        return self.head(x + self.cross(x, text, keep))


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    x, text, noise = torch.randn(3, 4, 6, 8)
    full = torch.arange(6) < torch.tensor([[6], [4], [3], [5]])
    dropped = full.clone()
    dropped[2, int(fixed) :] = False
    batches = itertools.cycle([full, full, full, dropped])

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.mse_loss(model(x, text, next(batches)), noise)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 9


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
