"""Models that overflow fp16 for inputs of about 100, and are fine for inputs of about 1."""

import math
from collections import OrderedDict

import torch
from torch import nn


class Labelled(torch.Tensor):
    """A subclass with ordinary memory, whose type spreads to every result."""


def gain(factor, width=4):
    layer = nn.Linear(width, width)
    layer.weight.data = factor * (torch.eye(width) + 0.05 * torch.randn(width, width))
    return layer


def loud_pair():
    """`up` overflows. Its promoted output is then too large for `down`, which brings it back."""
    torch.manual_seed(0)
    layers = {"first": gain(1), "drop": nn.Dropout(0.1), "up": gain(3000), "act": nn.ReLU()}
    layers |= {"down": gain(1e-3), "norm": nn.BatchNorm1d(4), "head": nn.Linear(4, 3)}
    return nn.Sequential(OrderedDict(layers))


class MaskedAttention(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.q, self.k = gain(factor), gain(factor)

    def forward(self, x):
        future = torch.ones(len(x), len(x), dtype=torch.bool, device=x.device).triu(1)
        return (self.q(x) @ self.k(x).T).masked_fill(future, -math.inf).softmax(-1) @ x


class Residual(nn.Module):
    """Both terms fit into fp16, and their sum does not."""

    def __init__(self):
        super().__init__()
        self.left, self.right, self.norm = gain(400), gain(400), nn.LayerNorm(4)

    def forward(self, x):
        return self.norm(self.left(x) + self.right(x))


def batch(size, rows=8):
    return size * (1 + 0.1 * torch.rand(rows, 4, generator=torch.Generator().manual_seed(1)))
