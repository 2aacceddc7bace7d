"""Fine-tuning only the float16 embeddings changes almost none of them."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "embed.weight",
    "cause": "lost_update",
    "fix": (
        "Keep the trained table in float32, because the steps are below half a float16 spacing."
    ),
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("embed", nn.Embedding(16, 8))
    model.add_module("head", nn.Linear(8, 4))
    model.head.requires_grad_(False)
    dtype = torch.float32 if fixed else torch.float16
    model.to(dtype)
    model.start = model.embed.weight.detach().clone()  # read by sick() only
    x, y = torch.arange(16), torch.randint(4, (16,))
    optimizer = torch.optim.SGD(model.embed.parameters(), lr=1e-3)

    def step():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x).float(), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool((model.embed.weight == model.start).float().mean() > 0.8)
