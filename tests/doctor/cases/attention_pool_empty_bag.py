"""Attention pooling under bfloat16 autocast gives a NaN loss on a batch in which one bag has no
items. Going back to float32 does not help."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "pool",
    "cause": "not_precision",
    "fix": (
        "Keep at least one position unmasked, because a softmax over nothing but -inf is NaN "
        "in any type."
    ),
}


class AttentionPool(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.score = nn.Linear(8, 1, bias=False)

    def forward(self, items, lengths):
        if self.fixed:
            lengths = lengths.clamp(min=1)
        padding = torch.arange(items.shape[1]) >= lengths[:, None]
        scores = self.score(items).masked_fill(padding[..., None], float("-inf"))
        return (scores.softmax(1) * items).sum(1)


class Net(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.embed = nn.Embedding(30, 8)
        self.pool = AttentionPool(fixed)
        self.head = nn.Linear(8, 2)

    def forward(self, tokens, lengths):
        return self.head(self.pool(self.embed(tokens), lengths))


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net(fixed)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)
    tokens, labels = torch.randint(30, (6, 5)), torch.randint(2, (6,))
    lengths = torch.tensor([5, 3, 0, 4, 2, 5])

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = nn.functional.cross_entropy(model(tokens, lengths), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
