"""After model.half() the first loss is fine. One Adam step later the weights and every further
loss are NaN."""

import torch
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "embed.weight",
    "cause": "underflow",
    "fix": (
        "Keep the weights in float32 and use autocast with a GradScaler, because Adam's eps of "
        "1e-8 is zero in float16."
    ),
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, tokens):
        return self.head(self.embed(tokens).mean(1))


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net() if fixed else Net().half()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    scaler = torch.amp.GradScaler("cpu", enabled=fixed)
    tokens, labels = torch.randint(20, (8, 4)), torch.randint(2, (8,))

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16, enabled=fixed):
            loss = nn.functional.cross_entropy(model(tokens).float(), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 3


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
