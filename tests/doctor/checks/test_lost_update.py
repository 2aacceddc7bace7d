from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import Adam, AdamW

import ampcourse
from ampcourse.doctor.checks.lost_update import LostUpdate
from tests.doctor.checks.alone import alone, is_quiet, places
from tests.doctor.failures import BF16, net, train


@pytest.mark.parametrize("width", [32, 8192], ids=["whole", "sampled"])
@pytest.mark.parametrize(("rate", "is_lost"), [(1e-6, True), (1e-2, False)])
def test_updates_below_half_a_gap(width, rate, is_lost):
    model = nn.Sequential(nn.Linear(16, width, bias=False))
    training = train(model, weights=BF16, optimizer=partial(Adam, lr=rate))
    report = alone(LostUpdate, training)
    assert places(report) == [("lost_update", "optimizer", "0.weight")] * is_lost
    assert ("sampled" in str(report)) == (is_lost and width > 32)


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}], ids=str)
def test_a_weight_decay_that_is_lost_while_the_rest_arrives(options):
    def with_decay(decay, **precision):
        optimizer = partial(AdamW, lr=2e-3, weight_decay=decay, **options)
        return alone(LostUpdate, train(net(), optimizer=optimizer, **precision))

    (finding,) = with_decay(0.5, weights=BF16).findings
    assert (finding.cause, finding.op) == ("lost_update", "mul_")
    assert "as for weight decay" in finding.evidence
    assert is_quiet(with_decay(0.5, autocast=BF16))
    slight = with_decay(0.01, weights=BF16)
    assert is_quiet(slight) and "as for weight decay" in slight.notes[0]


@pytest.mark.parametrize("wrap", [ampcourse.MasterWeights, ampcourse.StochasticUpdates])
def test_small_updates_that_are_kept_are_not_lost(wrap):
    training = train(net(), weights=BF16, optimizer=lambda weights: wrap(Adam(weights, lr=1e-5)))
    assert is_quiet(alone(LostUpdate, training))


class Compensated(torch.optim.Optimizer):
    """It makes its state in the first step, as most optimizers do."""

    def __init__(self, weights):
        super().__init__(weights, {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            if not self.state[weight]:
                self.state[weight]["rest"] = torch.zeros_like(weight)
            rest, before = self.state[weight]["rest"], weight.clone()
            rest.add_(weight.grad, alpha=-1e-3)
            weight.add_(rest)
            rest.add_(before - weight)


def test_an_optimizer_with_kahan_summation_of_its_own_loses_nothing():
    def report(optimizer):
        model = net()
        nn.init.zeros_(model.head.bias)
        return alone(LostUpdate, train(model, weights=BF16, optimizer=optimizer), steps=5)

    assert is_quiet(report(Compensated))
    assert report(partial(torch.optim.SGD, lr=1e-3)).findings[0].cause == "lost_update"


def test_fresh_memory_that_is_filled_in_parts_has_lost_nothing():
    def join(x):
        torch.full_like(x, 1e30)  # The allocator may hand out this memory again.
        joined = x.new_empty(x.shape)
        joined[:, :16], joined[:, 16:] = x[:, :16], x[:, 16:]
        return joined

    model, inputs, kept = net(join).bfloat16(), torch.randn(64, 16, dtype=BF16), []
    model.middle.register_forward_hook(lambda *call: kept.append(call[-1]))
    with torch.no_grad():
        assert is_quiet(alone(LostUpdate, (model, None, lambda: model(inputs)), steps=8))


def warming_up(peak, steps, *, by_a_scheduler):
    """The rate rises to its peak over 200 steps."""
    model = nn.Embedding(64, 64).bfloat16()
    optimizer, target = Adam(model.parameters(), lr=peak), torch.randn(64, 64)
    if by_a_scheduler:
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    rates = (peak * step / 200 for step in range(1, 200))

    def step():
        optimizer.param_groups[0]["lr"] = next(rates)
        optimizer.zero_grad()
        (model(torch.arange(64)).float() - target).square().mean().backward()
        optimizer.step()

    return alone(LostUpdate, (model, optimizer, step), steps)


def test_a_warm_up_is_judged_by_its_full_rate():
    report = warming_up(0.05, 2, by_a_scheduler=True)
    assert is_quiet(report) and "At the full rate it would keep" in report.notes[0]
    assert warming_up(1e-4, 2, by_a_scheduler=True).findings[0].cause == "lost_update"


def test_a_harm_that_has_stopped_is_reported_as_that():
    assert warming_up(0.05, 2, by_a_scheduler=False).findings[0].cause == "lost_update"
    report = warming_up(0.05, 12, by_a_scheduler=False)
    assert is_quiet(report) and "A harm has stopped: lost_update in weight" in report.notes[-1]


def test_an_activation_that_is_written_in_a_later_call_has_lost_no_update():
    layers = nn.Sequential(nn.Linear(16, 64), nn.Softplus(), nn.ReLU(inplace=True)).bfloat16()
    with torch.no_grad(), ampcourse.watch(layers, deep=True) as watcher:
        x = torch.randn(8, 16, dtype=BF16)
        for layer in layers:
            x = layer(x)
    assert watcher.findings == []


def test_loading_nearly_the_same_weights_loses_no_update():
    model = nn.Linear(16, 64).half()
    model.weight.data[0] = 0
    weights = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    model.load_state_dict(weights)
    weights["weight"][0] = 1e-9
    assert is_quiet(alone(LostUpdate, (model, None, lambda: model.load_state_dict(weights))))


def test_a_relu_in_place_after_a_norm_has_lost_no_update():
    model = nn.Sequential(nn.BatchNorm1d(16), nn.ReLU(inplace=True)).bfloat16()
    inputs = 1000 + torch.rand(64, 16)
    assert is_quiet(alone(LostUpdate, (model, None, lambda: model(inputs.bfloat16()))))
