from functools import partial

import pytest
import torch
from torch.optim import SGD

from ampcourse.doctor.checks.stale_cache import StaleCache
from tests.doctor.checks.alone import alone, is_quiet, places
from tests.doctor.failures import BF16, net, train


def loop_inside_autocast(rate=0.1, **options):
    model, optimizer, step = train(net(), autocast=BF16, optimizer=partial(SGD, lr=rate))

    def three_steps():
        with torch.autocast("cpu", BF16, **options):
            for _ in range(3):
                step()

    return alone(StaleCache, (model, optimizer, three_steps), steps=1)


def test_a_block_that_is_open_across_the_update():
    assert places(loop_inside_autocast()) == [("stale_cache", "forward", "stem.weight")]


def test_the_printed_cures_work():
    assert is_quiet(loop_inside_autocast(cache_enabled=False))
    assert is_quiet(alone(StaleCache, train(net(), autocast=BF16)))


def test_an_old_copy_of_a_weight_that_has_not_moved_is_no_harm():
    assert is_quiet(loop_inside_autocast(rate=0))


@pytest.mark.parametrize("swap", [torch.Tensor.copy_, torch.Tensor.set_])
def test_other_weights_that_are_swapped_in_between_two_passes(swap):
    model, inputs = net(), torch.randn(8, 16)

    def step():
        with torch.autocast("cpu", BF16):
            model(inputs)
            with torch.no_grad():
                swap(model.head.weight, torch.randn(4, 32))
            return model(inputs)

    report = alone(StaleCache, (model, None, step))
    assert places(report) == [("stale_cache", "forward", "head.weight")]


def test_it_points_to_the_outer_block_and_names_the_line_that_reads():
    (finding,) = loop_inside_autocast().findings
    assert finding.code == 'with torch.autocast("cpu", BF16, **options):'
    assert "failures.py:" in finding.evidence
