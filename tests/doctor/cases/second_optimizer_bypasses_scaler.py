"""A float16 recommender has one optimizer for its embeddings and one for its dense layers. The
embeddings grow huge at once, as if their learning rate were too high."""

import torch
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "",
    "cause": "scaler_misuse",
    "fix": "Step both optimizers through scaler.step, or one of them applies scaled gradients.",
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(32, 8)
        self.head = nn.Linear(8, 4)

    def forward(self, ids):
        return self.head(self.table(ids).tanh())


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.Adam(model.head.parameters(), lr=0.02)
    table_optimizer = torch.optim.SGD(model.table.parameters(), lr=1.0)
    scaler = torch.amp.GradScaler("cpu", init_scale=16384.0)
    x, labels = torch.arange(32), torch.randint(4, (32,))

    def step():
        table_optimizer.zero_grad()
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.cross_entropy(model(x), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        if fixed:
            scaler.step(table_optimizer)
        else:
            table_optimizer.step()
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 6


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(model.table.weight.abs().max() > 30)
