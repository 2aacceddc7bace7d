"""A loop that changes its weights itself, and steps no optimizer."""

import pytest
import torch

from ampcourse import watch
from tests.doctor.failures import HALF, net


def in_place(weight, rate):
    weight.data.add_(weight.grad, alpha=-rate)


def by_replacing(weight, rate):
    weight.data = weight.data - rate * weight.grad


def report_on(update, rate, scale=None):
    torch.manual_seed(0)
    model, inputs, labels = net(), torch.randn(32, 16), torch.randint(4, (32,))
    scaler = torch.amp.GradScaler("cpu", scale or 1, enabled=bool(scale))
    with watch(model, deep=True) as watcher:
        for _ in range(6):
            model.zero_grad()
            with torch.autocast("cpu", HALF, enabled=bool(scale)):
                loss = torch.nn.functional.cross_entropy(model(inputs), labels)
            scaler.scale(loss).backward()
            for weight in model.parameters():
                update(weight, rate)
    return watcher.report


@pytest.mark.parametrize("update", [in_place, by_replacing])
def test_it_can_diverge(update):
    assert not report_on(update, 0.1).findings
    (finding,) = report_on(update, 100.0).findings
    assert finding.cause == "not_precision" and "The loss grows" in finding.evidence


def test_it_reads_gradients_that_are_still_scaled(emulated):
    finding = report_on(in_place, 0.1, scale=256).findings[0]
    assert (finding.cause, finding.op) == ("scaler_misuse", "add_")
    assert not report_on(in_place, 0.1 / 256, scale=256).findings
