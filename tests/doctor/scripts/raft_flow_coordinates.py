"""torchvision's small RAFT estimates flow on a wide strip, under bf16 autocast. The coordinate grid
is made in the type of the feature maps.

RAFT keeps flow as the difference of two absolute positions. Past column 64 of the feature map
bfloat16 has steps of half a cell or more, so small corrections vanish and the flow on the right is
wrong. Cure: keep the coordinates in float32.

After https://github.com/princeton-vl/RAFT/issues/54
"""

import sys

import torch
import torch.nn.functional as F
from torchvision.models.optical_flow import raft_small

EXPECT = {"cause": "lost_update or lost_resolution", "where": []}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
model = raft_small().to("cuda").eval()


def estimate(first, second):
    one, two = model.feature_encoder(torch.cat([first, second])).chunk(2)
    model.corr_block.build_pyramid(one, two)
    hidden, context = model.context_encoder(first).split([96, 64], dim=1)
    hidden, context = hidden.tanh(), context.relu()
    rows, columns = torch.meshgrid(*(torch.arange(n) for n in one.shape[2:]), indexing="ij")
    start = torch.stack([columns, rows])[None].to(
        "cuda", torch.float32 if fixed else one.dtype
    )  # culprit
    position = start.clone()
    for _ in range(3):
        lookup = model.corr_block.index_pyramid(centroids_coords=position)
        hidden, delta = model.update_block(hidden, context, lookup, position - start)
        position = position + delta  # culprit
    return 8 * (position - start).float()  # culprit


first = F.interpolate(torch.rand(1, 3, 16, 80), size=(128, 640), mode="bilinear").to("cuda") * 2 - 1
second = first.roll(2, dims=3)
with torch.no_grad():
    reference = estimate(first, second)
    with torch.autocast("cuda", dtype=torch.bfloat16):
        flow = estimate(first, second)
error = (flow - reference)[0, 0].abs() / reference[0, 0].abs().mean()
still = (flow[0, 0] == 0).float().mean()
print(
    f"SYMPTOM horizontal flow is off by {error[:, :4].mean():.1%} on the left and "
    f"{error[:, 64:].mean():.1%} on the right; {still:.0%} of it is exactly 0"
)
