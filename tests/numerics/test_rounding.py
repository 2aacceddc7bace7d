import math

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ampcourse import FloatFormat, float_format, range_stats, round_to
from ampcourse.numerics.formats import FORMATS
from ampcourse.numerics.ranges import RangeStats

REFERENCES = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}


def values_ties_and_their_neighbours(name):
    bits = float_format(name).bits
    patterns = np.arange(2**bits).astype(np.uint16 if bits == 16 else np.uint8)
    with np.errstate(invalid="ignore", over="ignore"):
        values = patterns.view(REFERENCES[name]).astype(np.float64)
        values = np.unique(values[np.isfinite(values)])
        # One step past each end, for the tie between the largest value and overflow.
        values = np.r_[2 * values[0] - values[1], values, 2 * values[-1] - values[-2]]
        points = np.r_[values, (values[1:] + values[:-1]) / 2].astype(np.float32)
        return np.r_[points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)]


@pytest.mark.parametrize("name", REFERENCES)
def test_every_value_and_tie_rounds_as_in_ml_dtypes(name, device):
    points = values_ties_and_their_neighbours(name)
    with np.errstate(over="ignore"):
        expected = points.astype(REFERENCES[name]).astype(np.float32)
    actual = round_to(torch.from_numpy(points).to(device), name).cpu().numpy()
    np.testing.assert_array_equal(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[expected == 0].all()


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float8_e5m2, torch.float8_e4m3fn]
)
def test_every_value_and_tie_rounds_as_in_torch(dtype):
    points = torch.from_numpy(values_ties_and_their_neighbours(float_format(dtype).name))
    if dtype == torch.float8_e4m3fn:  # Releases of torch differ on whether this cast saturates.
        points = points[points.abs() <= 464]
    actual, expected = round_to(points, dtype), points.to(dtype).float()
    assert torch.equal(actual, expected)
    assert torch.equal(actual.signbit(), expected.signbit())


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float8_e4m3fn])
def test_saturating_is_torchs_cast_after_a_clamp(dtype):
    points = torch.from_numpy(values_ties_and_their_neighbours(float_format(dtype).name))
    largest = torch.finfo(dtype).max
    expected = points.clamp(-largest, largest).to(dtype).float()
    assert torch.equal(round_to(points, dtype, saturate=True), expected)


@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float8_e4m3fn])
def test_every_fp8_bit_pattern_keeps_its_value(dtype):
    """The patterns include minus zero, infinity and NaN, and come as a real fp8 tensor."""
    patterns = torch.arange(256, dtype=torch.uint8)
    expected = patterns.numpy().view(REFERENCES[float_format(dtype).name]).astype(np.float32)
    actual = round_to(patterns.view(dtype), dtype).numpy()
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(actual, patterns.view(dtype).float().numpy())
    assert np.signbit(actual[actual == 0]).tolist() == [False, True]


@pytest.mark.parametrize("name", REFERENCES)
def test_limits_are_those_of_ml_dtypes(name):
    ours, theirs = float_format(name), ml_dtypes.finfo(REFERENCES[name])
    for limit in ("max", "eps", "smallest_normal", "smallest_subnormal", "bits"):
        assert getattr(ours, limit) == float(getattr(theirs, limit))


def test_tf32_has_the_digits_of_fp16_and_the_range_of_fp32():
    x = torch.rand(1000) + 1
    assert torch.equal(round_to(x * 2.0**100, "tf32"), x.half().float() * 2.0**100)


def test_doubles_are_rounded_once():
    assert round_to(1 + 2**-11 + 2**-40, "fp16").item() == 1 + 2**-10


@given(st.floats(width=32, allow_nan=False), st.sampled_from(sorted(FORMATS)))
def test_stochastic_rounding_gives_one_of_the_two_neighbours(value, name):
    outcomes = round_to(torch.full((64,), value), name, "stochastic", saturate=True).unique()
    assert len(outcomes) <= 2
    assert torch.equal(round_to(outcomes, name), outcomes)
    if len(outcomes) == 2:
        assert outcomes[0] < value < outcomes[1]
        assert round_to(outcomes.double().mean(), name) in outcomes


def test_stochastic_rounding_is_unbiased_and_repeatable():
    x = torch.full((200_000,), -1.03)
    first, second = (
        round_to(x, "e4m3", "stochastic", generator=torch.Generator().manual_seed(1)) for _ in "ab"
    )
    assert torch.equal(first, second)
    assert first.mean().item() == pytest.approx(-1.03, abs=5e-4)


@pytest.mark.parametrize("name", FORMATS)
def test_saturation_keeps_nan(name):
    largest = float_format(name).max
    result = round_to(torch.tensor([math.inf, -math.inf, math.nan]), name, saturate=True)
    assert result[:2].tolist() == [largest, -largest]
    assert result[2].isnan()


def test_the_result_type_holds_the_result():
    largest = torch.tensor([65504.0]).half()
    assert round_to(largest, "bf16").item() == 65536
    assert round_to(largest, "e4m3", saturate=True).dtype == torch.float16
    assert round_to(torch.tensor([2049]), "fp16").item() == 2048
    assert largest.item() == 65504


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: round_to(1.0, "bf61"), 'Did you mean "bf16"'),
        (lambda: round_to(1.0, torch.int8), "not a known format"),
        (lambda: round_to(1.0, "fp16", "up"), '"nearest" or "stochastic"'),
        (lambda: FloatFormat("wide", 11, 52), "so that float32 holds"),
    ],
)
def test_bad_arguments_name_the_allowed_ones(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_range_stats_counts_each_element_once():
    small = torch.tensor([0, 1e-9, -(2**-25), 1e-7, 1e-5])
    large = torch.tensor([1, 65519, -65520, math.inf, math.nan])
    assert range_stats([small, large], "fp16") == RangeStats(1, 2, 2, 2, 1, 2)
    assert range_stats(torch.tensor([6.5, 8.0]), "e2m1") == RangeStats(0, 0, 0, 1, 1, 0)


@pytest.mark.parametrize(
    ("x", "words"),
    [(torch.eye(2).to_sparse(), "to_dense"), (torch.ones(2) * 1j, "real and imaginary")],
)
def test_a_tensor_that_cannot_be_rounded_is_told_what_to_do(x, words):
    with pytest.raises(TypeError, match=words):
        round_to(x, "fp16")
