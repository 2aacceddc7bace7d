import pytest
import torch
from torch import nn

from ampcourse.doctor.checks.answers import CoarseAnswers
from tests.doctor.checks.alone import alone, is_quiet
from tests.doctor.failures import BF16, HALF, net


def served(use, model=None, dtype=BF16):
    """The report on a model whose outputs go to `use`."""
    model, inputs = (model or net()).to(dtype), torch.randn(64, 16, dtype=dtype)

    @torch.no_grad()
    def step():
        use(model(inputs))

    return alone(CoarseAnswers, (model, None, step))


def test_outputs_that_are_all_one_number():
    model = net()
    assert is_quiet(served(len, model))
    nn.init.constant_(model.head.bias, 500)
    (finding,) = served(len, model).findings
    assert (finding.cause, finding.module) == ("lost_resolution", "head")


def test_saturated_scores_are_harm_when_they_are_ranked_and_not_at_a_threshold():
    (finding,) = served(lambda logits: (logits + 8).sigmoid().argsort(0)).findings
    assert (finding.cause, finding.op) == ("lost_resolution", "sigmoid")
    assert is_quiet(served(lambda logits: (logits + 8).sigmoid() > 0.5))
    assert is_quiet(served(lambda logits: logits.sigmoid().argsort(0)))


@pytest.mark.parametrize(("level", "is_harmed"), [(101_300, True), (0, False)])
def test_a_forecast_that_is_cast_back_in_its_own_units(level, is_harmed):
    report = served(lambda output: (100 * output.float() + level).bfloat16())
    assert [finding.op for finding in report.findings] == ["_to_copy"] * is_harmed


@pytest.mark.parametrize(("dtype", "is_harmed"), [(HALF, True), (torch.float32, False)], ids=str)
def test_boxes_that_are_moved_far_apart_by_their_class(dtype, is_harmed):
    nms = pytest.importorskip("torchvision.ops").nms
    classes = torch.arange(16).repeat_interleave(4)[:, None]

    def prune(output):
        boxes = output.to(dtype) + torch.tensor([0, 0, 9, 9]) + (30_000 + 640 * classes).to(dtype)
        nms(boxes.float(), torch.linspace(0, 1, 64), 0.5)

    assert [finding.op for finding in served(prune, dtype=HALF).findings] == ["nms"] * is_harmed


@pytest.mark.parametrize(("level", "is_harmed"), [(30, True), (0, False)])
def test_the_best_of_scores_that_fall_onto_a_few_numbers(level, is_harmed):
    report = served(lambda output: (output + level).argmax())
    assert [finding.op for finding in report.findings] == ["add"] * is_harmed
