"""A bfloat16 reward model gives the chosen and the rejected answer the same score, so its loss
sits at log 2. Its hidden states do differ and nothing is NaN."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "score",
    "cause": "lost_resolution",
    "fix": "Run the score head in float32, because bfloat16 counts in twos around 300.",
}


class Net(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.body = nn.Linear(16, 16)
        self.score = nn.Linear(16, 1)
        nn.init.normal_(self.score.weight, std=0.02)
        nn.init.constant_(self.score.bias, 300.0)  # a ranking loss does not pin the offset
        self.score.bias.requires_grad_(False)

    def forward(self, x):
        h = self.body(x).tanh()
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=not self.fixed):
            return self.score(h.float())


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net(fixed)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.004)
    pairs = torch.randn(2, 32, 16)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            chosen, rejected = model(pairs).float()
            loss = -nn.functional.logsigmoid(chosen - rejected).mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 6


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(abs(losses[-1] - 0.693147) < 1e-4)
