"""A ConvNeXt classifies land cover in four-band tiles cut from a scene, under bfloat16 autocast.

The scene's corner lies outside the swath and is stored as NaN. Training is fine until a tile
reaches into it; then the loss and all weights are NaN. Cure: fill the missing pixels on loading.

After https://github.com/NRCan/geo-deep-learning/issues/68
"""

import sys

import numpy as np
import torch
import torch.nn.functional as F
from timm.models.convnext import ConvNeXt

EXPECT = {"cause": "bad_input", "where": ["stem"]}

fixed = "--fixed" in sys.argv
torch.manual_seed(0)
rng = np.random.default_rng(0)
cover = rng.integers(3, size=(14, 14))
spectra = rng.uniform(0.05, 0.5, (4, 3))
scene = spectra[:, cover].repeat(32, 1).repeat(32, 2) + rng.normal(0, 0.05, (4, 448, 448))
rows, columns = np.indices((448, 448))
scene[:, rows + columns > 875] = np.nan  # The raster's nodata value.


class Tiles(torch.utils.data.Dataset):
    def __len__(self):
        return cover.size

    def __getitem__(self, index):
        row, column = divmod(index, 14)
        tile = scene[:, 32 * row : 32 * row + 32, 32 * column : 32 * column + 32]
        tile = ((tile - 0.25) / 0.15).astype(np.float32)  # culprit
        return np.nan_to_num(tile) if fixed else tile, cover[row, column]


model = ConvNeXt(in_chans=4, num_classes=3, depths=(1, 1, 1, 1), dims=(8, 16, 16, 32)).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
loader = torch.utils.data.DataLoader(Tiles(), batch_size=14, shuffle=True)
losses = []
for _ in range(2):
    for tiles, labels in loader:
        with torch.autocast("cuda", dtype=torch.bfloat16):
            loss = F.cross_entropy(model(tiles.cuda()), labels.cuda())  # culprit
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
print(f"SYMPTOM loss {losses[0]:.3f} -> {losses[-1]:.3f}, {np.isnan(losses).sum()} NaN steps of 28")
