"""After the optimizer state is moved to float16, the first update throws the weights far away
and the loss explodes. It looks like too high a learning rate, and nothing is NaN."""

import torch
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "readout.weight",
    "cause": "underflow",
    "fix": "Keep the second moment in float32, because small squared gradients are 0 in float16.",
}


class CompactRMSprop(torch.optim.Optimizer):
    """RMSprop that keeps its second moment in a chosen type to save memory."""

    def __init__(self, params, lr, dtype):
        super().__init__(params, {"lr": lr})
        self.dtype = dtype

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state["square_avg"] = torch.zeros_like(p, dtype=self.dtype)
                moment = state["square_avg"]
                moment.copy_(0.9 * moment.float() + 0.1 * p.grad.square())
                p.addcdiv_(p.grad, moment.float().sqrt() + 1e-8, value=-group["lr"])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.readout = nn.Linear(16, 8, bias=False)

    def forward(self, x):
        return self.readout(x)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net()
    dtype = torch.float32 if fixed else torch.float16
    optimizer = CompactRMSprop(model.parameters(), 0.01, dtype)
    x, target = 0.02 * torch.randn(64, 16), 0.01 * torch.randn(64, 8)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = nn.functional.mse_loss(model(x), target)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 6


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(max(losses) > 100 * losses[0])
