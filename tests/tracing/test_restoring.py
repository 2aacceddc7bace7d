"""Snapshot and SavedState put things back in place."""

import math
import random

import numpy as np
import pytest
import torch
from torch import nn

from ampcourse.tracing.saved_state import SavedState
from ampcourse.tracing.snapshot import RandomState, Snapshot


def test_all_three_random_generators_go_back():
    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()

    state, first = RandomState(), draw()
    state.restore()
    assert draw() == first


def test_a_snapshot_restores_buffers_that_were_written_or_replaced():
    norm = nn.BatchNorm1d(2)
    snapshot, variance = Snapshot(norm), norm.running_var
    norm(torch.randn(4, 2))
    norm.running_var = torch.zeros(5)
    snapshot.restore()
    assert norm.running_var is variance
    assert (variance.tolist(), norm.running_mean.tolist()) == ([1, 1], [0, 0])
    assert norm.num_batches_tracked == 0


def test_only_an_element_that_was_finite_counts_as_spoiled():
    norm = nn.BatchNorm1d(2)
    norm.running_mean[0] = -math.inf
    snapshot = Snapshot(norm)
    assert not any(snapshot.spoiled_flags())
    norm.running_mean[1] = math.inf
    assert any(snapshot.spoiled_flags())


def test_a_saved_state_undoes_a_step_and_finds_the_scheduler_itself():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    weight, values = model.weight, model.weight.detach().clone()
    saved = SavedState(model, optimizer)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    scheduler.step()
    saved.restore()
    assert model.weight is weight
    assert torch.equal(weight, values)
    assert weight.grad is None
    assert not optimizer.state
    assert (optimizer.param_groups[0]["lr"], scheduler.last_epoch) == (0.1, 0)


def test_a_lazy_model_is_refused():
    with pytest.raises(ValueError, match="Call it once first"):
        SavedState(nn.LazyLinear(2))
