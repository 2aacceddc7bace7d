"""Three classifiers for 28 x 28 images."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn


class SmallCNN(nn.Sequential):
    """Two convolutions with BatchNorm and a linear layer, for 28 x 28 grey images.

    Args:
        num_classes: The number of outputs.

    Example:
        >>> assert ampcourse.models.SmallCNN()(images).shape == (8, 10)
    """

    def __init__(self, num_classes: int = 10) -> None:
        super().__init__(
            OrderedDict(
                conv1=nn.Conv2d(1, 10, kernel_size=3),
                relu1=nn.ReLU(),
                norm1=nn.BatchNorm2d(10),
                conv2=nn.Conv2d(10, 20, kernel_size=3),
                relu2=nn.ReLU(),
                norm2=nn.BatchNorm2d(20),
                flatten=nn.Flatten(),
                linear=nn.Linear(20 * 24 * 24, num_classes),
            )
        )


class MLP(nn.Sequential):
    """Linear layers of the given widths with ReLU between them. It flattens its input.

    Args:
        widths: From the input's to the output's.

    Example:
        >>> assert ampcourse.models.MLP((784, 64, 10))(images).shape == (8, 10)
    """

    def __init__(self, widths: Sequence[int] = (784, 512, 512, 10)) -> None:
        if len(widths) < 2:
            raise ValueError(f"widths is {widths}. Give at least an input and an output width.")
        layers: list[nn.Module] = [nn.Flatten()]
        for inputs, outputs in pairwise(widths):
            layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        super().__init__(*layers[:-1])


class SmallTransformer(nn.Module):
    """A transformer encoder that reads a 28 x 28 image as a sequence of 28 rows.

    Args:
        width: The length of each row's vector.
        depth: The number of layers.
        heads: The number of attention heads.
        num_classes: The number of outputs.

    Example:
        >>> assert ampcourse.models.SmallTransformer()(images).shape == (8, 10)
    """

    def __init__(
        self, width: int = 128, depth: int = 2, heads: int = 4, num_classes: int = 10
    ) -> None:
        super().__init__()
        self.embed = nn.Linear(28, width)
        self.position = nn.Parameter(0.02 * torch.randn(28, width))
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(width, heads, 4 * width, dropout=0.0, batch_first=True)
                for _ in range(depth)
            )
        )
        self.head = nn.Linear(width, num_classes)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """The ten logits for each image of 28 by 28 pixels."""
        rows = self.embed(images.reshape(-1, 28, 28)) + self.position
        return self.head(self.layers(rows).mean(dim=1))
