"""A preference loss under bfloat16 autocast stays at exactly log 2 and the reward margin at
zero, although the policy is being updated."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "",
    "cause": "lost_resolution",
    "fix": (
        "Sum the token log-probabilities in float32, because policy and reference totals "
        "round to the same bfloat16 number."
    ),
}


def sequence_scores(model, tokens, fixed):
    logits = model(tokens[:, :-1])
    log_probs = (logits.float() if fixed else logits).log_softmax(-1)
    return log_probs.gather(-1, tokens[:, 1:, None]).sum((1, 2))


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("embed", nn.Embedding(32, 16))
    model.add_module("head", nn.Linear(16, 32))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    tokens = torch.randint(32, (2, 600))
    with torch.no_grad(), torch.autocast("cpu", dtype=torch.bfloat16):
        reference = sequence_scores(model, tokens, fixed)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            chosen, rejected = sequence_scores(model, tokens, fixed) - reference
            loss = -F.logsigmoid(0.1 * (chosen - rejected).float())
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return all(bool(loss == losses[0]) for loss in losses)
