"""A float16 recurrent tagger ported from a fixed loss scale to a GradScaler stops learning.
Everything is finite and no step is skipped."""

import torch
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "",
    "cause": "scaler_misuse",
    "fix": (
        "Drop the division by the loss scale, because scaler.step() divides the gradients again."
    ),
}


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8)
        self.cell = nn.GRUCell(8, 12)
        self.head = nn.Linear(12, 3)

    def forward(self, tokens):
        state = None
        for word in self.embed(tokens).unbind(1):
            state = self.cell(word, state)
        return self.head(state)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Tagger()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    scaler = torch.amp.GradScaler("cpu", init_scale=8192.0)
    tokens, labels = torch.randint(20, (16, 5)), torch.randint(3, (16,))

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.cross_entropy(model(tokens), labels)
        scaler.scale(loss).backward()
        if not fixed:
            for p in model.parameters():
                p.grad.div_(scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 5


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(losses[-1] > 0.99 * losses[0])
