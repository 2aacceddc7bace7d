"""A latent world model for a control task runs in float16 with float32 master weights.

The learned prior is much narrower than the posterior on some transitions. torch.distributions
squares the ratio of the two scales in float16, the KL term is inf, and the scaler skips those
steps whatever its scale. Cure: build the distributions from float32 parameters.

After https://github.com/NVIDIA/apex/issues/812
"""

import copy
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal, kl_divergence

EXPECT = {"cause": "overflow", "where": ["distributions/kl.py"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)


def gaussian(stats):
    mean, raw = (stats.float() if fixed else stats).chunk(2, -1)  # culprit
    return Normal(mean, F.softplus(raw) + 1e-3)


class WorldModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.prior = nn.Sequential(nn.Linear(14, 64), nn.ELU(), nn.Linear(64, 16))
        self.posterior = nn.Sequential(nn.Linear(12, 64), nn.ELU(), nn.Linear(64, 16))
        self.decoder = nn.Sequential(nn.Linear(8, 64), nn.ELU(), nn.Linear(64, 12))

    def forward(self, state, action, following):
        prior = gaussian(self.prior(torch.cat([state, action], -1)))
        posterior = gaussian(self.posterior(following))
        kl = kl_divergence(posterior, prior)  # culprit
        decoded = self.decoder(posterior.rsample().to(state.dtype))
        return F.mse_loss(decoded.float(), following.float()), kl.float().mean()


master = WorldModel().cuda()
model = copy.deepcopy(master).half()
optimizer = torch.optim.Adam(master.parameters(), lr=1e-3)
scaler = torch.amp.GradScaler("cuda", init_scale=1.0)
units = torch.tensor([1.0] * 6 + [12.0] * 6)  # Joint angles, then joint velocities.
push = torch.randn(2, 12)
history, skipped = [], 0
for _ in range(40):
    state, action = units * torch.randn(256, 12), torch.randn(256, 2)
    batch = [t.cuda().half() for t in (state, action, 0.9 * state + action @ push)]
    error, kl = model(*batch)
    model.zero_grad()
    scaler.scale(error + 0.01 * kl).backward()
    for kept, used in zip(master.parameters(), model.parameters(), strict=False):
        kept.grad = used.grad.float()
    scale = scaler.get_scale()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(master.parameters(), 10.0)
    scaler.step(optimizer)
    scaler.update()
    skipped += scaler.get_scale() < scale
    model.load_state_dict(master.state_dict())
    history.append((error.item(), kl.item()))
(e0, k0), (e1, k1) = history[0], history[-1]
print(
    f"SYMPTOM KL {k0:.1f} -> {k1:.1f}, reconstruction {e0:.1f} -> {e1:.1f}, "
    f"{skipped} of 40 steps skipped"
)
