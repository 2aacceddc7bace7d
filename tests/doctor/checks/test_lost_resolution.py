import pytest
import torch

from ampcourse.doctor.checks.lost_resolution import LostResolution
from tests.doctor.checks.alone import alone, places
from tests.doctor.failures import BF16, HALF, net, train


@pytest.mark.parametrize(("length", "is_harmed"), [(2048, True), (256, False)])
def test_a_table_of_positions_that_was_cast_with_the_model(length, is_harmed):
    model = net()
    model.middle.register_buffer("positions", torch.arange(length).float())
    report = alone(LostResolution, train(model, weights=BF16), steps=1)
    assert places(report) == [("lost_resolution", "forward", "middle")] * is_harmed


@pytest.mark.parametrize(("dtype", "is_harmed"), [(BF16, True), (HALF, False)], ids=str)
def test_ids_that_pass_through_16_bits(dtype, is_harmed):
    table, ids = torch.randn(2048, 32), torch.arange(1000.0, 1032.0)
    model = net(lambda x: x + table[ids.to(x.dtype).long()].to(x.dtype))
    report = alone(LostResolution, train(model, weights=dtype))
    assert places(report) == [("lost_resolution", "forward", "middle")] * is_harmed


@pytest.mark.parametrize(("base", "is_harmed"), [(10.0, True), (2.0, False)])
def test_digits_that_a_product_packs_into_an_index(base, is_harmed):
    table = torch.randn(10_000, 32)

    def quantise(x):
        digits = (x[:, :4].detach().float().sigmoid() * (base - 1)).round()
        return x + table[(digits @ base ** torch.arange(4)).long()]

    training = train(net(quantise), autocast=BF16, inputs=3 * torch.randn(512, 16))
    report = alone(LostResolution, training)
    assert places(report) == [("lost_resolution", "forward", "middle")] * is_harmed


@pytest.mark.parametrize(("distance", "is_harmed"), [(30.0, True), (0.0, False)])
def test_nearest_neighbours_of_points_far_from_the_origin(distance, is_harmed):
    points = distance + torch.randn(32, 3)

    def gather(x):
        squares = points.square().sum(1, keepdim=True)
        nearest = (squares - 2 * points @ points.T + squares.T).topk(4, largest=False).indices
        return x[nearest].mean(1)

    report = alone(LostResolution, train(net(gather), autocast=BF16))
    assert places(report) == [("lost_resolution", "forward", "middle")] * is_harmed


def test_singular_vectors_are_arbitrary_and_their_product_is_not():
    rotations = torch.linalg.qr(torch.randn(64, 4, 4)).Q

    def align(x):
        left, _, right = torch.linalg.svd(rotations.to(x.dtype).float())
        return (x.float().view(64, 4, 4) @ left @ right).view(x.shape).to(x.dtype)

    assert not alone(LostResolution, train(net(align), weights=BF16)).findings


def test_times_that_a_closure_subtracts_before_it_calls_the_model():
    model, times = net().bfloat16(), 1.7e9 + 3600 * torch.rand(2, 32, 16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def closure():
        now, then = times.bfloat16()
        model((now - then) / 3600).square().mean().backward()

    report = alone(LostResolution, (model, optimizer, lambda: optimizer.step(closure)))
    assert places(report) == [("lost_resolution", "forward", "")]
