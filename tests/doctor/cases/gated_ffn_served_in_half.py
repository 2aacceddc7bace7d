"""A language model pretrained in bfloat16 gives NaN logits when it is served in float16."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "ffn.down",
    "cause": "overflow",
    "fix": "Serve in bfloat16, because the output of the down projection exceeds 65504.",
}


class GatedFFN(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(16, 64), nn.Linear(16, 64)
        self.down = nn.Linear(64, 16)
        with torch.no_grad():  # stands in for the outlier channels of a pretrained model
            self.gate.weight.mul_(20)
            self.up.weight.mul_(20)
            self.down.weight[3].mul_(3000)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one inference step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("embed", nn.Embedding(30, 16))
    model.add_module("ffn", GatedFFN())
    model.add_module("norm", nn.LayerNorm(16))
    model.add_module("head", nn.Linear(16, 30))
    model.to(torch.bfloat16 if fixed else torch.float16).eval()
    tokens = torch.randint(30, (33,))

    def step():
        with torch.no_grad():
            return F.cross_entropy(model(tokens[:-1]).float(), tokens[1:])

    return model, None, step


STEPS = 2


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss).all() for loss in losses)
