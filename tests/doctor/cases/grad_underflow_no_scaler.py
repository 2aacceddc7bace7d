"""Under float16 autocast without a GradScaler the main task trains, while a lightly weighted
second head never learns. There is no warning."""

import torch
from torch import nn

EXPECT = {
    "phase": "backward",
    "module": "aux_head",
    "cause": "underflow",
    "fix": (
        "Add a GradScaler, or use bfloat16, because gradients below 3e-8 become zero in float16."
    ),
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(16, 16)
        self.head = nn.Linear(16, 4)
        self.aux_head = nn.Linear(16, 256)

    def forward(self, x):
        h = self.trunk(x).tanh()
        return self.head(h), self.aux_head(h)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    scaler = torch.amp.GradScaler("cpu", enabled=fixed)
    x, labels, dense = torch.randn(128, 16), torch.randint(4, (128,)), torch.rand(128, 256)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            logits, aux = model(x)
            loss = nn.functional.cross_entropy(logits, labels)
            loss = loss + 1e-4 * nn.functional.mse_loss(aux, dense)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 3


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not model.aux_head.weight.grad.any()
