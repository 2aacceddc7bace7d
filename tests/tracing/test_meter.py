import torch

from ampcourse.tracing.meter import ACTIVATIONS, GRADIENTS, STATE, WEIGHTS, MemoryMeter


def test_a_tensor_counts_until_it_is_freed_and_a_view_is_free():
    with MemoryMeter() as meter:
        first = torch.ones(100)
        view = first.view(10, 10)
        second = view * 2
        del first, view
        second.sum()
    assert meter.totals() == [400, 400, 800, 404]


def test_the_parts_go_by_label_and_the_rest_are_activations():
    weight = torch.ones(100, requires_grad=True)
    with MemoryMeter() as meter:
        doubled = weight * 2
        doubled.sum().backward()
    meter.label([weight], WEIGHTS)
    meter.label([weight.grad, None], GRADIENTS)
    assert meter.parts_now() == {WEIGHTS: 400, GRADIENTS: 400, STATE: 0, ACTIVATIONS: 400}


def test_scratch_counts_for_one_operation():
    with MemoryMeter() as meter:
        values = torch.ones(100)
        meter.add_scratch(50)
        values.mul_(2)
    assert meter.totals() == [450, 400]
