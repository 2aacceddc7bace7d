"""After one episode with a jackpot reward, the critic of an agent with float16 optimizer state
never changes again. Its losses, gradients and weights are all finite."""

import torch
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "value.weight",
    "cause": "poisoned_state",
    "fix": "Keep the second moment in float32, because once it is inf every update is zero.",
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


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.value = nn.Linear(8, 1, bias=False)

    def forward(self, x):
        return self.value(x)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Critic()
    dtype = torch.float32 if fixed else torch.float16
    optimizer = CompactRMSprop(model.parameters(), 0.01, dtype)
    x, returns = 0.5 + torch.rand(32, 8), 5 + torch.rand(32, 1)
    jackpot = returns.clone()
    jackpot[0] = 5e4
    batches = iter([returns, returns, returns, jackpot])

    def step():
        model.before = model.value.weight.detach().clone()  # read by sick() only
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = nn.functional.mse_loss(model(x), next(batches, returns))
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 10


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return torch.equal(model.value.weight, model.before)
