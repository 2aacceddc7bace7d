"""A VAE moved to float16 autocast with a GradScaler has a normal first loss. One update later
its weights are huge and the loss is not finite."""

import torch
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "",
    "cause": "scaler_misuse",
    "fix": (
        "Call scaler.step(optimizer) and scaler.update(), because optimizer.step() applies "
        "gradients that are still scaled."
    ),
}


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(12, 8)
        self.decoder = nn.Linear(4, 12)

    def forward(self, x, noise):
        mean, log_var = self.encoder(x).float().chunk(2, -1)
        divergence = 0.5 * (mean.square() + log_var.exp() - 1 - log_var).mean()
        return self.decoder(mean + noise * (0.5 * log_var).exp()), divergence


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = VAE()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=16384.0)
    x, noise = torch.randn(32, 12), torch.randn(32, 4)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            decoded, divergence = model(x, noise)
            loss = nn.functional.mse_loss(decoded, x) + divergence
        scaler.scale(loss).backward()
        if fixed:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
