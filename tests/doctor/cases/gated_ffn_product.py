"""A checkpoint pretrained in bfloat16 gives NaN when fine-tuned in float16."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "ffn",
    "cause": "overflow",
    "fix": "Run the gated feed-forward block in float32, because gate times value passes 65504.",
}


class Gated(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.gate, self.up = nn.Linear(8, 16), nn.Linear(8, 16)
        self.down = nn.Linear(16, 8)

    def forward(self, x):
        with torch.autocast("cpu", enabled=not self.fixed, dtype=torch.float16):
            return x + self.down(F.gelu(self.gate(x)) * self.up(x))


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("ffn", Gated(fixed))
    model.add_module("norm", nn.LayerNorm(8))
    model.add_module("head", nn.Linear(8, 4))
    x, y = torch.randn(16, 8), torch.randint(4, (16,))
    x = 300 * x  # stands in for a large residual stream
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.cross_entropy(model(x).float(), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
