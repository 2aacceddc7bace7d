import pytest
import torch

from ampcourse import watch
from ampcourse.doctor.checks.damaged_samples import DamagedSamples
from tests.doctor.checks.alone import alone, places
from tests.doctor.failures import BF16, HALF, net, train


@pytest.mark.parametrize(("dtype", "is_harmed"), [(HALF, True), (BF16, False)], ids=str)
def test_two_loud_clips_of_64_are_silenced_before_the_model(dtype, is_harmed):
    clips = torch.randn(64, 16)
    clips[[5, 9]] *= 500

    def normalised():
        narrow = clips.to(dtype)
        return narrow / narrow.square().sum(-1, keepdim=True).sqrt()

    report = alone(DamagedSamples, train(net(), autocast=dtype, inputs=normalised))
    assert places(report) == [("overflow", "forward", "")] * is_harmed
    assert ("2 of 64 reach the model" in str(report).replace("\n", " ")) == is_harmed


@pytest.mark.parametrize(("is_fed_back", "cause"), [(True, "not_precision"), (False, "bad_input")])
def test_what_a_sampler_makes_of_the_models_output_is_no_bad_input(is_fed_back, cause):
    model, noise = torch.nn.Linear(4, 4), torch.randn(8, 4)

    with watch(model, deep=True) as watcher, torch.no_grad():
        output = model(noise)
        model((output if is_fed_back else noise) / 0.0)
    assert watcher.findings[0].cause == cause
