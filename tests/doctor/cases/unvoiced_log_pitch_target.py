"""A float16 pitch predictor skips every third step with NaN gradients while its masked loss
stays finite, which looks like an overflow in the backward pass."""

import itertools

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "",
    "cause": "bad_input",
    "fix": "Fill the -inf log pitch of unvoiced frames in the data, as a mask leaves NaN grads.",
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(16, 16)
        self.head = nn.Linear(16, 1)

    def forward(self, x, log_pitch):
        error = (self.head(self.encoder(x).tanh()) - log_pitch).square()
        return torch.where(log_pitch > -10, error, 0.0).mean()


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    x, pitch = torch.randn(32, 16), 0.5 + torch.rand(32, 1)
    gaps = pitch.clone()
    gaps[10:13] = 0
    unvoiced = gaps.log().clamp(min=-20) if fixed else gaps.log()
    batches = itertools.cycle([pitch.log(), pitch.log(), unvoiced])

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = model(x, next(batches))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 9


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(p.grad).all() for p in model.parameters())
