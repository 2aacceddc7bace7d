"""Preference tuning under bfloat16 autocast reports a loss of exactly log 2 step after step,
although the policy is moving away from its reference."""

from collections import OrderedDict

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "",
    "cause": "lost_resolution",
    "fix": (
        "Take and sum the log-probabilities in float32, because sequence totals near -700 are"
        " 4 apart in bfloat16."
    ),
}


def sequence_log_probs(logits, tokens, fixed):
    log_probs = (logits.float() if fixed else logits).log_softmax(-1)
    return log_probs.gather(-1, tokens[..., 1:, None]).sum((-2, -1))


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    layers = OrderedDict(
        embed=nn.Embedding(32, 8),
        head=nn.Linear(8, 32),
    )
    model = nn.Sequential(layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
    pair = torch.randint(32, (2, 200))  # the chosen answer, then the rejected one
    with torch.no_grad(), torch.autocast("cpu", dtype=torch.bfloat16):
        reference = sequence_log_probs(model(pair[:, :-1]), pair, fixed)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            chosen, rejected = sequence_log_probs(model(pair[:, :-1]), pair, fixed) - reference
            loss = -nn.functional.logsigmoid(0.5 * (chosen - rejected).float())
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 3


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return all(loss == losses[0] for loss in losses)
