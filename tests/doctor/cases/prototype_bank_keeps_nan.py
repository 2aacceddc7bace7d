"""One float16 batch is skipped by the GradScaler and training recovers. The nearest-prototype
evaluation, which uses a running bank of features, is NaN for the rest of the run."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "bank",
    "cause": "poisoned_state",
    "fix": "Write only finite features to the bank, because the scaler protects the weights only.",
}


class Bank(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.register_buffer("prototypes", torch.zeros(4, 16))

    def forward(self, h, labels):
        members = nn.functional.one_hot(labels, 4).T.unsqueeze(-1)
        means = (members * h.detach().float()).sum(1) / members.sum(1)
        if not self.fixed or torch.isfinite(means).all():
            self.prototypes.lerp_(means, 0.1)
        return h


class Net(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.stem = nn.Linear(16, 16)
        self.norm = nn.LayerNorm(16)
        self.bank = Bank(fixed)
        self.head = nn.Linear(16, 4)

    def forward(self, x, labels):
        h = self.norm(self.stem(x))
        self.bank(h, labels)
        return self.head(h)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net(fixed)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    clean, labels = torch.randn(32, 16), torch.arange(32) % 4
    outlier = clean.clone()
    outlier[0] = 6e4 * model.stem.weight.detach()[0].sign()  # its projection exceeds float16
    batches = iter([clean, clean, clean, outlier])

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            x = next(batches, clean)
            if fixed:  # bound the input as well, so that no batch overflows
                x = x.clamp(-10, 10)
            loss = nn.functional.cross_entropy(model(x, labels), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 9


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(torch.isfinite(losses[-1]) and not torch.isfinite(model.bank.prototypes).all())
