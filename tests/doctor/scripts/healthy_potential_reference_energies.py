"""An interatomic potential is trained under fp16 autocast on total energies beyond -65504 eV,
of which only a few eV are to be learnt.

Nothing goes wrong: the reference energies are subtracted in float64, padding atoms sit at an
infinite distance where the basis is zero, and the loss matches float32's.

After https://github.com/torchmd/torchmd-net/pull/275
"""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn

EXPECT = {"cause": "healthy", "where": []}

torch.manual_seed(0)
accelerator = Accelerator(mixed_precision="fp16")
REFERENCE = torch.tensor([0, -13.6, -1029.9, -2042.6, -70045.3], dtype=torch.float64)


class Potential(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 16, padding_idx=0)
        self.filter = nn.Linear(12, 16, bias=False)
        self.readout = nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, 1))
        self.register_buffer("centres", torch.linspace(0, 5, 12))

    def forward(self, species, distance):
        x = self.embed(species)
        basis = torch.exp(-2 * (distance[..., None] - self.centres) ** 2)
        x = x + (self.filter(basis) * x[:, None]).mean(2)
        return (self.readout(x)[..., 0].float() * (species > 0)).sum(1)


def molecules():
    species, positions = torch.randint(5, (32, 10)), 1.5 * torch.randn(32, 10, 3)
    real = (species > 0)[:, None] & (species > 0)[..., None] & ~torch.eye(10, dtype=torch.bool)
    distance = torch.cdist(positions, positions).masked_fill(~real, torch.inf)
    binding = -0.2 * species.sum(1) - 0.1 * torch.exp(-distance).sum((1, 2))
    return species, distance, REFERENCE[species].sum(1) + binding


model = Potential()
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=3e-3))
losses = []
for _step in range(60):
    species, distance, total = molecules()
    target = (total - REFERENCE[species].sum(1)).float().to(accelerator.device)
    energy = model(species.to(accelerator.device), distance.to(accelerator.device))
    loss = F.smooth_l1_loss(energy, target)
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()
    losses.append(loss.item())
print(f"SYMPTOM none: loss {losses[0]:.3f} -> {sum(losses[-10:]) / 10:.3f}")
