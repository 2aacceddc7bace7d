import math

import pytest
import torch

from ampcourse.tracing import measures

INF = math.inf


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e5m2])
def test_a_tensor_is_finite_even_if_its_sum_is_not(dtype):
    large = torch.full((8,), torch.finfo(dtype).max)
    assert measures.is_finite(large.to(dtype))
    for bad in (INF, -INF, math.nan):
        large[3] = bad
        assert not measures.is_finite(large.to(dtype))


def test_one_bad_tensor_among_many_is_noticed():
    large = torch.full((8,), 60_000.0).half()
    assert measures.are_surely_finite([])
    assert measures.are_surely_finite([large, torch.ones(2)])
    assert not measures.are_surely_finite([large, torch.tensor([1, math.nan])])


def test_a_total_of_squares_fails_where_adams_second_moment_would():
    huge = [torch.tensor([1e30, 1.0])]
    assert measures.total(huge).isfinite()
    assert not measures.total_of_squares(huge).isfinite()


@pytest.mark.parametrize(("other", "is_mask"), [(0.0, True), (INF, False), (math.nan, False)])
def test_a_mask_has_only_minus_inf(other, is_mask):
    assert measures.has_only_minus_inf(torch.tensor([-INF, other])) == is_mask


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_a_norm_survives_squares_that_leave_fp32(size):
    assert measures.norm(torch.tensor([3.0, 4.0]) * size) == pytest.approx(
        5 * size, abs=0, rel=1e-6
    )


def test_damage_is_relative_and_leaves_out_what_is_not_finite():
    right = torch.full((4,), 2.0)
    assert measures.damage(torch.full((4,), 2.5).half(), right) == (0.5, 2.0, True)
    partial = measures.damage(torch.tensor([2.5, 2.5, 2.5, INF]).half(), right)
    assert partial.error == pytest.approx(0.25)
    assert not partial.is_whole


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("value", [0.0, 1.0, 3.0, 2048.0])
def test_the_gap_is_the_distance_to_torchs_next_value(value, dtype):
    start = torch.tensor(value, dtype=dtype)
    following = start.nextafter(torch.tensor(INF, dtype=dtype))
    assert measures.gap(value, dtype) == following.item() - value


def test_counts_and_spans_pass_over_zeros_and_infinities():
    values = torch.tensor([0.0, -0.0, 0.5, -2.0, 8.0, INF]).half()
    assert measures.count_nonzero(values) == 4
    assert measures.nonfinite_share(values) == (1, 6)
    assert measures.largest(values) == 8
    assert measures.span(values) == (0.5, 2, 8)
    assert measures.span(torch.zeros(3)) is None
