"""Each rule of shadows/blame.py decides a case: without the rule, the outcome is another."""

import pytest
import torch
from torch import nn

from ampcourse import diagnose
from ampcourse.doctor.checks import CHECKS
from ampcourse.doctor.shadows import blame
from tests.doctor.checks.alone import alone, places
from tests.doctor.failures import BF16, FAILURES, HALF, Apply


def stalled_sum():
    total = torch.full((32,), 256, dtype=BF16)
    for term in (0.8 + torch.rand(64, 32) / 8).bfloat16():
        total = total + term
    return total


def sum_by_index():
    zeros, ones = torch.zeros(1, 32, dtype=BF16), torch.ones(2000, 32, dtype=BF16)
    return zeros.index_add(0, torch.zeros(2000, dtype=torch.long), ones)


def close_values(size=64):
    return (1000 + torch.rand(size)).bfloat16() - 1000


def gradient_that_cancels():
    x, factors = torch.zeros(64, requires_grad=True), (1000 + torch.rand(64)).bfloat16()
    return torch.autograd.grad([x * factors, x * -1000], x, [torch.ones(64)] * 2)[0]


def mean_of_a_norm():
    x = torch.randn(64, 32)
    return torch.native_layer_norm(
        (x - x.mean(1, keepdim=True)).bfloat16(), [32], None, None, 1e-5
    )[1]


def drifted_and_subtracted():
    exact = x = 1 + torch.rand(64)
    x = x.bfloat16()
    for _ in range(5):
        x, exact = x * x, exact * exact
    return x.float() / exact - (1 + 0.02 * torch.randn(64))


def mean_of_centred_values():
    x = torch.randn(64, 256)
    return (x - x.mean(1, keepdim=True) + 1e-6).bfloat16().float().mean(1)


def residual_of_a_good_fit():
    target = torch.randn(256)
    return (target + 1e-4 * torch.randn(256)).half().float() - target


def causes_in(compute):
    torch.manual_seed(0)
    model = nn.Identity()
    return [
        finding.cause for finding in diagnose(lambda: model(compute()), model, steps=2).findings
    ]


ACCUSED = {
    blame.stalled_running_sum: (stalled_sum, "lost_update"),
    blame.underflow: (lambda: (1e-4 * torch.rand(64)).to(HALF) * 1e-4, "underflow"),
    blame.sum_inside_one_operation: (sum_by_index, "lost_update"),
    blame.magnified_rounding: (close_values, "lost_resolution"),
}
EXCUSED = {
    blame.is_a_gradient_or_an_update: gradient_that_cancels,
    blame.is_a_further_output: mean_of_a_norm,
    blame.inputs_had_drifted: drifted_and_subtracted,
    blame.is_a_total_near_zero: mean_of_centred_values,
    blame.is_the_residual_of_a_good_fit: residual_of_a_good_fit,
}


def without(rules, left_out):
    return tuple(rule for rule in rules if rule is not left_out)


@pytest.mark.parametrize("rule", blame.ACCUSATIONS)
def test_an_accusation_names_its_fault(rule, emulated, monkeypatch):
    compute, cause = ACCUSED[rule]
    assert causes_in(compute) == [cause]
    monkeypatch.setattr(blame, "ACCUSATIONS", without(blame.ACCUSATIONS, rule))
    assert cause not in causes_in(compute)


@pytest.mark.parametrize("rule", blame.EXCUSES)
def test_an_excuse_spares_its_case(rule, emulated, monkeypatch):
    assert causes_in(EXCUSED[rule]) == []
    monkeypatch.setattr(blame, "EXCUSES", without(blame.EXCUSES, rule))
    assert causes_in(EXCUSED[rule]) == ["lost_resolution"]


@pytest.mark.parametrize(("size", "is_reported"), [(8, False), (64, True)])
def test_a_few_values_have_to_be_off_in_two_steps(size, is_reported):
    sizes = iter([size, 0, 0])
    assert bool(causes_in(lambda: close_values(next(sizes)))) == is_reported


def test_terms_that_bring_their_own_error_are_no_stalled_sum():
    def residual_stream():
        total = torch.zeros(64, dtype=BF16)
        for _ in range(20):
            total = total + torch.sin(20 * (1 + torch.rand(64)).bfloat16() * 1.5)
        return total

    assert causes_in(residual_stream) == []


def test_an_operation_that_only_places_values_is_not_blamed_for_their_rounding():
    def angles():
        rounded = (65536 + torch.arange(64.0)).bfloat16()
        placed = torch.zeros(64, dtype=BF16)
        placed[torch.arange(64)] = rounded
        return placed.cos()

    model = Apply(lambda _: angles())
    (finding,) = diagnose(lambda: model(None), model, steps=2).findings
    assert finding.code.startswith("rounded =")


@pytest.mark.parametrize(
    "draw", [torch.rand, lambda *size, dtype: torch.empty(*size, dtype=dtype).uniform_()]
)
def test_a_16_bit_draw_that_is_zero_is_a_fault_of_precision(draw):
    model = nn.Linear(1, 1)
    report = diagnose(lambda: model(draw(4096, 1, dtype=BF16).log().float()), model, steps=1)
    assert report.findings[0].cause == "lost_resolution"
    assert report.findings[0].fix.startswith("Draw these numbers in float32")


@pytest.mark.slow
@pytest.mark.parametrize("name", FAILURES)
def test_the_order_of_the_checks_does_not_matter(name):
    case = FAILURES[name]
    reports = [alone(checks, case.build(False), case.STEPS) for checks in (CHECKS, CHECKS[::-1])]
    assert places(reports[0]) == places(reports[1]) != []
