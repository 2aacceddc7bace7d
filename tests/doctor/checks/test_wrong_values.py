import pytest
import torch

from ampcourse.doctor.checks.wrong_values import WrongValues
from tests.doctor.checks.alone import alone, places
from tests.doctor.failures import BF16, HALF, Apply, net, train


@pytest.mark.parametrize(("dtype", "is_harmed"), [(HALF, True), (BF16, False)], ids=str)
def test_an_overflow_that_a_division_swallows(dtype, is_harmed):
    def rms_norm(x):
        return x * x.square().mean(-1, keepdim=True).rsqrt()

    report = alone(WrongValues, train(net(rms_norm, gain=600), weights=dtype), steps=1)
    assert places(report) == [("overflow", "forward", "middle")] * is_harmed
    assert ("is finite, but off by" in str(report)) == is_harmed


def test_the_mean_of_centred_values_is_noise_and_no_harm():
    model, series = Apply(lambda x: x.mean(1)), torch.randn(64, 48)
    centred = series - series.mean(1, keepdim=True) + 1e-4
    assert not alone(WrongValues, (model, None, lambda: model(centred.bfloat16()))).findings


@pytest.mark.parametrize(("count", "is_harmed"), [(600, True), (20, False)])
def test_a_sampler_that_adds_in_fp32_and_rounds_after_each_of_its_steps(count, is_harmed):
    def integrate(x):
        for _ in range(count):
            x = (x.float() + 1 / count).to(x.dtype)
        return x

    model, start = Apply(integrate), (1 + torch.rand(8, 16)).bfloat16()
    report = alone(WrongValues, (model, None, lambda: model(start)), steps=1)
    assert [finding.cause for finding in report.findings] == ["lost_update"] * is_harmed
