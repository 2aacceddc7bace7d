"""The short cut for Adam gives, bit for bit, what the optimizer's own step gives."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import Adam, AdamW

from ampcourse import KahanUpdates, StochasticUpdates, emulate_gpu
from ampcourse._containers import tensors_in
from benchmarks.allocator import peak_bytes
from benchmarks.waits import count_calls
from tests.precision.loops import assert_identical, through_a_file

pytestmark = pytest.mark.usefixtures("emulated")
BF16 = torch.bfloat16
WRAPPERS = {
    "kahan": KahanUpdates,
    "kahan-lean": partial(KahanUpdates, state_dtype=BF16),
    "stochastic": StochasticUpdates,
    "stochastic-lean": partial(StochasticUpdates, state_dtype=BF16),
}
wrappers = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


def odd_weights(dtype, device):
    torch.manual_seed(0)
    # The first is stepped in slices.
    shapes = [(1500, 400), (16,), (), (0, 3), (32, 32), (32, 32), (16, 16)]
    values = [torch.randn(shape).to(dtype) for shape in shapes]
    values.append(torch.randn(8, 4, 3, 3).to(dtype, memory_format=torch.channels_last))
    values += [torch.randn(16), torch.randn(16, dtype=torch.float64)]
    return [nn.Parameter(value.to(device)) for value in values]


def trained(wrap, make, device, dtype=BF16):
    """Train two groups with a schedule, and resume once. Some weights sit out some steps."""
    weights = odd_weights(dtype, device)
    other = {"lr": 0.03, "weight_decay": 0.3, "betas": (0.8, 0.9), "eps": 1e-3}
    optimizer = wrap(make([{"params": weights[::2]}, {"params": weights[1::2]} | other]))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    for idle in ([4], [4], [], [0, 5], []):
        used = [weight for number, weight in enumerate(weights) if number not in idle]
        optimizer.backward(sum(weight.float().square().sum() for weight in used) / 64)
        optimizer.step()
        scheduler.step()
        if len(idle) == 2:
            optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    return weights, optimizer.state_dict()


@wrappers
@pytest.mark.parametrize(
    "make",
    [
        AdamW,
        partial(Adam, weight_decay=0.1, maximize=True),
        partial(Adam, decoupled_weight_decay=True, foreach=True),
        partial(AdamW, amsgrad=True),
        partial(AdamW, lr=torch.tensor(0.01)),
    ],
)
def test_the_result_is_that_of_one_step_of_all(wrap, make, device):
    def make_anew(groups):  # The scheduler writes into a rate that is a tensor.
        return deepcopy(make)(groups)

    assert_identical(
        trained(wrap, make_anew, device), trained(partial(wrap, in_pieces=False), make_anew, device)
    )


@wrappers
def test_so_it_is_with_scaled_fp16_gradients(wrap, device):
    scaled = partial(wrap, loss_scale=128)
    assert_identical(
        trained(scaled, AdamW, device, torch.float16),
        trained(partial(scaled, in_pieces=False), AdamW, device, torch.float16),
    )


def step(optimizer):
    for weight in optimizer.param_groups[0]["params"]:
        weight.grad = torch.ones_like(weight)
    optimizer.step()


@wrappers
def test_the_optimizers_own_step_is_not_needed(wrap, device, monkeypatch):
    weight = nn.Parameter(torch.ones(1000, dtype=BF16, device=device))
    optimizer = wrap(AdamW([weight], 0.125, weight_decay=0))
    monkeypatch.setattr(AdamW, "step", None)
    step(optimizer)
    step(optimizer)
    assert weight.float().mean().item() == pytest.approx(0.75, abs=1e-3)
    assert optimizer.state[weight]["step"] == 2


def test_a_step_that_somebody_has_replaced_is_called():
    plain, calls = AdamW([nn.Parameter(torch.ones(8, dtype=BF16))]), []
    plain.step = lambda: calls.append(AdamW.step(plain))
    optimizer = KahanUpdates(plain)
    for _ in range(3):
        step(optimizer)
    assert len(calls) == 3


@wrappers
def test_a_plain_optimizers_state_in_another_layout_is_taken_over(wrap):
    def continued(**options):
        weight = odd_weights(BF16, "cpu")[7]
        plain = AdamW([weight], 0.01)
        weight.grad = torch.randn_like(weight)
        plain.step()
        assert not plain.state[weight]["exp_avg"].is_contiguous()
        optimizer = wrap(plain, **options)
        step(optimizer)
        step(optimizer)
        return weight, optimizer.state_dict()

    assert_identical(continued(), continued(in_pieces=False))


@wrappers
def test_the_first_step_needs_no_more_memory_than_later_ones(wrap):
    def train(steps):
        optimizer = wrap(AdamW([nn.Parameter(torch.zeros(512, 784, dtype=BF16))]))
        for _ in range(steps):
            step(optimizer)
        return optimizer

    warm = train(1)
    kept = sum(tensor.nbytes for tensor in tensors_in((warm.state_dict(), warm.model_weights())))
    assert peak_bytes(partial(train, 1)) <= kept + peak_bytes(partial(step, warm)) + 100


def test_pieces_are_fewer_where_calls_count():
    def calls(**options):
        weights = [nn.Parameter(torch.zeros(2**10, 2**10, dtype=BF16)) for _ in range(12)]
        optimizer = StochasticUpdates(torch.optim.Adam(weights, **options))
        step(optimizer)
        return count_calls(partial(step, optimizer))

    assert calls(foreach=True) < calls()


@wrappers
def test_the_stand_in_gpu_takes_the_short_cut_too(wrap, monkeypatch):
    with emulate_gpu(cuda=True):
        test_the_optimizers_own_step_is_not_needed(wrap, "cuda", monkeypatch)
