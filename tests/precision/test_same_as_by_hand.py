"""The wrappers give the weights, the scale and the skips of a hand-written loop, bit for bit."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ampcourse
from tests.precision.loops import (
    OPTIMIZERS,
    Recipe,
    assert_identical,
    by_hand,
    o2_reference,
    with_apex,
    with_torch_amp,
)

FEATURES = [
    {},
    {"max_norm": 0.3},
    {"micro_batches": 3},
    {"penalty": True},
    {"max_norm": 0.3, "micro_batches": 2, "penalty": True},
]


@pytest.mark.parametrize("features", FEATURES, ids=str)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_torch_amp_and_o1(optimizer, features, device, emulated):
    recipe = Recipe(optimizer=optimizer, device=device.type, **features)
    expected = by_hand(recipe)
    assert 4 <= sum(expected[2]) < 10
    assert_identical(with_apex(recipe, "O1"), expected)
    assert_identical(with_torch_amp(recipe, growth_interval=2), by_hand(recipe, growth_interval=2))


@pytest.mark.parametrize("features", FEATURES[:3], ids=str)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_o2(optimizer, features, device, emulated):
    recipe = Recipe(optimizer=optimizer, device=device.type, **features)
    assert_identical(with_apex(recipe, "O2"), o2_reference(recipe))


@pytest.mark.parametrize("features", FEATURES, ids=str)
def test_bf16_without_emulation(features, device):
    recipe = Recipe("...r..", dtype=torch.bfloat16, device=device.type, **features)
    assert_identical(with_torch_amp(recipe), by_hand(recipe))
    assert_identical(with_apex(recipe, "O1"), by_hand(recipe))


@settings(max_examples=30)
@given(
    st.builds(
        Recipe,
        history=st.text(".xr", min_size=1, max_size=12),
        optimizer=st.sampled_from(["sgd", "adam", "foreach"]),
        micro_batches=st.integers(1, 3),
        max_norm=st.sampled_from([0.0, 0.1, 10.0]),
    ),
    st.fixed_dictionaries(
        {
            "init_scale": st.floats(1, 1e7),
            "growth_factor": st.floats(1.1, 8),
            "backoff_factor": st.floats(0.3, 0.9),
            "growth_interval": st.integers(1, 4),
        }
    ),
)
def test_any_history_and_settings(recipe, scaling):
    with ampcourse.emulate_gpu():
        assert_identical(with_torch_amp(recipe, **scaling), by_hand(recipe, **scaling))
        assert_identical(with_apex(recipe, "O2"), o2_reference(recipe))
