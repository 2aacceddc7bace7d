"""In a float16 mixture of experts, whole experts get gradients of exactly zero for several
steps. Each batch holds one language and uses its experts only, so this must not be flagged."""

import itertools

import torch
from torch import nn

EXPECT = {
    "phase": "none",
    "module": "",
    "cause": "healthy",
    "fix": "Nothing to fix, though mixed batches reach every expert on each step.",
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(16, 16)
        self.experts = nn.ModuleList(nn.Linear(16, 4) for _ in range(3))

    def forward(self, x, language):
        h = self.stem(x).tanh()
        outputs = torch.stack([expert(h) for expert in self.experts], -1)
        route = nn.functional.one_hot(language, 3).to(outputs.dtype)
        return (outputs * route.unsqueeze(1)).sum(-1)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.4)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    x, labels = torch.randn(32, 16), torch.randint(4, (32,))
    languages = [torch.arange(32) % 3 if fixed else torch.full((32,), i) for i in range(3)]
    batches = itertools.cycle(languages)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.cross_entropy(model(x, next(batches)), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 10


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    finite = all(torch.isfinite(t).all() for t in [*losses, *model.parameters()])
    return not (finite and bool(losses[-1] < 0.95 * losses[0]))
