"""Under float16 autocast the loss is NaN from the first step, although queries and keys are
finite. The model is fine in float32."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "attn",
    "cause": "overflow",
    "fix": "Compute the query-key product and the softmax in float32 with autocast switched off.",
}


class Attention(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.query, self.key, self.value = (nn.Linear(16, 16) for _ in range(3))
        with torch.no_grad():  # stands in for projections that grew during a long run
            self.query.weight.mul_(200)
            self.key.weight.mul_(200)

    def forward(self, x):
        q, k, v = self.query(x), self.key(x), self.value(x)
        if self.fixed:
            with torch.autocast("cpu", enabled=False):
                weights = (q.float() @ k.float().mT / 4).softmax(-1)
        else:
            weights = (q @ k.mT / 4).softmax(-1)
        return weights @ v


class Net(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.attn = Attention(fixed)
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.attn(x).mean(1))


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net(fixed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scaler = torch.amp.GradScaler("cpu")
    x, labels = torch.randn(8, 12, 16), torch.randint(4, (8,))

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.cross_entropy(model(x), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 3


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
