"""The load-balancing bias of a bfloat16 mixture of experts grows for a few steps and then
stops, while one expert still takes most tokens. The loss looks normal."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "router",
    "cause": "lost_update",
    "fix": "Keep the balancing bias in float32, because 0.0015 cannot move a bfloat16 0.5.",
}


class Router(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.gate = nn.Linear(16, 2)
        with torch.no_grad():  # stands in for a resumed run with a favourite expert
            self.gate.bias.copy_(torch.tensor([1.1, -1.1]))
        dtype = torch.float32 if fixed else torch.bfloat16
        self.register_buffer("balance", torch.tensor([-0.492, 0.492], dtype=dtype))

    def forward(self, x):
        scores = 4 * self.gate(x).float().sigmoid()
        choice = nn.functional.one_hot((scores + self.balance).argmax(-1), 2).float()
        self.balance.add_((0.5 - choice.mean(0)).sign(), alpha=0.0015)
        return choice * scores / 4


class Net(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.router = Router(fixed)
        self.experts = nn.ModuleList(nn.Linear(16, 4) for _ in range(2))

    def forward(self, x):
        outputs = torch.stack([expert(x) for expert in self.experts], -1)
        return (outputs * self.router(x).unsqueeze(1)).sum(-1)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net(fixed)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    x, labels = torch.randn(32, 16), torch.randint(4, (32,))

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 14


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(model.router.balance[1] < 0.505)
