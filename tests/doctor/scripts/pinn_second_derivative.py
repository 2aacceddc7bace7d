"""A sine network solves a high-frequency Poisson problem under Lightning's 16-mixed precision.

The solution and its slope are small enough, but the second derivative passes 65504 inside
autograd.grad, which the loss scaler does not cover. The loss is not finite and every step is
skipped. Cure: take the second derivative of a scaled-down slope and undo that in float32.

After https://github.com/NVIDIA/physicsnemo-sym/pull/160
"""

import sys

import lightning as L
import torch
from torch import nn

EXPECT = {"cause": "overflow", "where": ["first"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
K = 400.0
SHRINK = 1 / 256 if fixed else 1.0
losses = []


class Poisson(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(1, 64)
        self.last = nn.Linear(64, 1)
        nn.init.normal_(self.first.weight, K, 10)
        nn.init.uniform_(self.first.bias, -3.14, 3.14)

    def forward(self, x):
        return self.last(torch.sin(self.first(x)))

    def training_step(self, x):
        x.requires_grad_()
        (u_x,) = torch.autograd.grad(self(x).sum(), x, create_graph=True)
        (u_xx,) = torch.autograd.grad((u_x * SHRINK).sum(), x, create_graph=True)  # culprit
        residual = u_xx / SHRINK / K**2 + torch.sin(K * x.detach())
        loss = residual.square().mean() + self(x.new_zeros(1, 1)).float().square().mean()
        losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


points = torch.utils.data.DataLoader(0.05 * torch.rand(128 * 40, 1), batch_size=128)
scaler = torch.amp.GradScaler("cuda", init_scale=128)
trainer = L.Trainer(
    accelerator="cuda",
    devices=1,
    plugins=L.pytorch.plugins.MixedPrecision("16-mixed", "cuda", scaler),
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(Poisson(), points)
print(f"SYMPTOM loss {losses[0]:.4f} -> {losses[-1]:.4f}, loss scale {scaler.get_scale():g}")
