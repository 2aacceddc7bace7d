"""One batch overflows, the GradScaler skips it and the training loss recovers. From then on
every evaluation returns NaN."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "bn",
    "cause": "poisoned_state",
    "fix": (
        "Restore the BatchNorm buffers after a non-finite step, because the scaler protects the"
        " weights only."
    ),
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(16, 16)
        self.bn = nn.BatchNorm1d(16)
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.bn(self.stem(x)).relu())


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu")
    clean, labels = torch.randn(16, 16), torch.randint(4, (16,))
    outlier = clean.clone()
    outlier[0] = 6e4 * model.stem.weight.detach()[0].sign()  # fits float16, its projection does not
    batches = iter([clean, outlier])

    def step():
        optimizer.zero_grad()
        saved = [buffer.clone() for buffer in model.buffers()] if fixed else None
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.cross_entropy(model(next(batches, clean)), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        if fixed and not torch.isfinite(loss):
            for buffer, before in zip(model.buffers(), saved, strict=True):
                buffer.copy_(before)
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    model.eval()
    with torch.no_grad():
        out = model(torch.ones(2, 16))
    model.train()
    return bool(torch.isfinite(losses[-1]) and not torch.isfinite(out).all())
