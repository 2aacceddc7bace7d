"""A small problem with every kind of state: dropout, shuffling, BatchNorm, a schedule."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ampcourse import SupervisedRunner


def points(count, seed=0):
    x = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :3].argmax(dim=1))


def problem(seed=0, batch_size=16, plain=False):
    """`plain` leaves out what depends on how the examples are split into batches."""
    torch.manual_seed(seed)
    middle = [nn.Tanh()] if plain else [nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.1)]
    model = nn.Sequential(nn.Linear(6, 8), *middle, nn.Linear(8, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return {
        "model": model,
        "criterion": nn.CrossEntropyLoss(),
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5),
        "loaders": {
            "train": DataLoader(points(101), batch_size, shuffle=True),
            "valid": DataLoader(points(37, seed=1), batch_size),
        },
    }


def train(parts, **options):
    runner = SupervisedRunner(device="cpu")
    runner.train(**parts | options)
    return runner
