import copy
import math
import pickle

import pytest
import torch
from torch import nn

import ampcourse
from ampcourse import KahanUpdates, MasterWeights, StochasticUpdates, TorchAMPOptimizer, amp
from tests.precision.loops import apex_backward, assert_identical, through_a_file

pytestmark = pytest.mark.usefixtures("emulated")
WIDE_UPDATES = [MasterWeights, KahanUpdates, StochasticUpdates]


def ones(size=1, dtype=torch.float32):
    return nn.Parameter(torch.ones(size, dtype=dtype))


def take_step(optimizer, weight, slope=1.0):
    optimizer.zero_grad()
    optimizer.backward((weight.float() * slope).sum())
    optimizer.step()


class KeepsTheLastGradient(torch.optim.SGD):
    """Stores the gradient itself and no copy, which is right where zero_grad sets it to None."""

    def step(self):
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None:
                self.state[weight].update(squares=weight.grad**2, last=weight.grad)


@pytest.mark.parametrize("state_dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("in_pieces", [False, True])
@pytest.mark.parametrize("wrapper", [KahanUpdates, StochasticUpdates])
def test_a_gradient_that_the_optimizer_keeps_stays_as_it_was(wrapper, in_pieces, state_dtype):
    weights = [ones(8, torch.bfloat16) for _ in range(3)]
    optimizer = wrapper(KeepsTheLastGradient(weights), in_pieces=in_pieces, state_dtype=state_dtype)
    for slopes in ([2, 3, 4], [5, 6, 7]):
        sum(slope * weight.sum() for slope, weight in zip(slopes, weights, strict=True)).backward()
        optimizer.step()
        assert [optimizer.state[weight]["last"].mean().item() for weight in weights] == slopes


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("wrapper", WIDE_UPDATES)
def test_updates_far_below_the_gap_arrive(wrapper, dtype, device):
    plain, wrapped = (nn.Parameter(torch.ones(2000, dtype=dtype, device=device)) for _ in "ab")
    optimizers = [torch.optim.SGD([plain], 1e-4), wrapper(torch.optim.SGD([wrapped], 1e-4))]
    for _ in range(500):
        for optimizer, weight in zip(optimizers, (plain, wrapped), strict=True):
            optimizer.zero_grad()
            weight.sum().backward()
            optimizer.step()
    assert (plain == 1).all()
    assert wrapped.dtype == dtype
    assert wrapped.float().mean().item() == pytest.approx(0.95, abs=2e-3)


@pytest.mark.parametrize("wrapper", WIDE_UPDATES)
def test_adam_survives_fp16_and_resumes_exactly(wrapper):
    def start():
        weight = ones(50, torch.float16)
        return weight, wrapper(torch.optim.Adam([weight], 3e-4), loss_scale="dynamic")

    (weight, optimizer), (twin, resumed) = start(), start()
    random_state = torch.get_rng_state()
    for step in range(20):
        if step == 10:
            twin.data.copy_(weight)
            resumed.load_state_dict(through_a_file(optimizer.state_dict()))
        take_step(optimizer, weight, 1e-4)
        take_step(resumed, twin, 1e-4 if step >= 10 else -1)
    assert torch.equal(twin, weight)
    assert weight.float().mean().item() == pytest.approx(1 - 20 * 3e-4, abs=5e-4)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("wrapper", WIDE_UPDATES)
def test_the_groups_hold_the_models_own_weights(wrapper):
    weight = ones(1000, torch.bfloat16)
    optimizer = wrapper(torch.optim.Adam([weight], 0.1))
    take_step(optimizer, weight)
    assert optimizer.param_groups[0]["params"][0] is weight
    assert optimizer.state[weight]["exp_avg"].dtype == torch.float32


def test_masters_keep_their_digits_but_follow_what_is_loaded_into_the_model():
    model = nn.Linear(2, 1, bias=False)
    nn.init.constant_(model.weight, 1.0001)
    optimizer = MasterWeights(torch.optim.SGD(model.parameters(), 0.0))
    model.half().load_state_dict({"weight": torch.tensor([[1.0, 5.0]])})
    take_step(optimizer, model.weight)
    assert_identical(optimizer.state_dict()["master_weights"], [torch.tensor([[1.0001, 5.0]])])
    assert model.weight.tolist() == [[1, 5]]


def test_an_optimizer_that_has_stepped_keeps_its_state():
    weight = ones(dtype=torch.float16)
    plain = torch.optim.SGD([weight], 0.125, momentum=0.5)
    weight.sum().backward()
    plain.step()
    take_step(MasterWeights(plain), weight)
    assert weight.item() == 1 - 0.125 - 0.125 * 1.5


@pytest.mark.parametrize("wrapper", [*WIDE_UPDATES, lambda o: TorchAMPOptimizer(o, 4.0)])
def test_groups_added_later_and_schedulers(wrapper):
    first, second = ones(dtype=torch.float16), ones(dtype=torch.float16)
    optimizer = wrapper(torch.optim.SGD([first], 0.25))
    optimizer.add_param_group({"params": second, "lr": 0.5})
    with pytest.raises(ValueError, match="more than one parameter group"):
        optimizer.add_param_group({"params": [first]})
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(2):
        take_step(optimizer, first + second)
        optimizer.load_state_dict(optimizer.state_dict())
        scheduler.step()
    assert (first.item(), second.item()) == (1 - 0.25 - 0.125, 1 - 0.5 - 0.25)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_sparse_gradients_with_accumulation_clipping_and_overflow(level):
    table = nn.Embedding.from_pretrained(torch.ones(4, 1), freeze=False, sparse=True)
    plain = torch.optim.SGD(table.parameters(), 0.5)
    table, optimizer = amp.initialize(table, plain, opt_level=level, loss_scale=8)
    for factor in (math.inf, 1):
        optimizer.zero_grad()
        apex_backward(table(torch.tensor([0, 0, 0, 1])).sum() * factor, optimizer)
        apex_backward(table(torch.tensor([1, 1, 1])).sum(), optimizer)
        norm = optimizer.clip_grad_norm(table, 1.25)
        optimizer.step()
        assert optimizer.step_was_skipped == (factor != 1)
    assert norm == 5
    assert table.weight.flatten().tolist() == pytest.approx([0.625, 0.5, 1, 1])


def test_a_fused_optimizer_that_skips_its_first_step_starts_clean():
    weight = ones()
    optimizer = TorchAMPOptimizer(torch.optim.SGD([weight], 0.5, momentum=0.9, fused=True))
    take_step(optimizer, weight, math.nan)
    assert optimizer.step_was_skipped
    assert not optimizer.state
    take_step(optimizer, weight)
    assert (optimizer.step_was_skipped, weight.item()) == (False, 0.5)


def test_optimizers_that_share_a_loss_match_one_grad_scaler():
    def run(wrapped):
        weights = [ones(), ones()]
        optimizers = [torch.optim.SGD([weight], 0.125) for weight in weights]
        scaler, scales = torch.amp.GradScaler("cpu", growth_interval=2), []
        if wrapped:
            config = {"growth_interval": 2}
            _, optimizers, _ = ampcourse.convert_to_torch_amp(nn.ReLU(), optimizers, None, config)
            scaler = optimizers[0].scaler
        for a, b in ((1, 1), (1, 1), (1, math.inf), (math.inf, 1), (math.inf, math.inf), (1, 1)):
            for optimizer in optimizers:
                optimizer.zero_grad()
            scaler.scale(weights[0] * a + weights[1] * b).backward()
            for optimizer in optimizers:
                optimizer.step() if wrapped else scaler.step(optimizer)
            if not wrapped:
                scaler.update()
            scales.append(scaler.get_scale())
        return weights, scales

    assert_identical(run(wrapped=True), run(wrapped=False))


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("clear", [True, False])
def test_a_gan_gets_the_gradients_that_it_would_in_fp32(level, clear):
    """The generator's loss leaves gradients in the critic, across a change of the scale."""

    def run(**options):
        models = [nn.Linear(1, 1, bias=False) for _ in range(2)]
        plain = [torch.optim.SGD([nn.init.ones_(model.weight)], 0.125) for model in models]
        (generator, critic), optimizers = amp.initialize(models, plain, **options)
        optimizers[0].scaler.is_enabled() and optimizers[0].scaler.set_growth_interval(1)
        for _ in range(2):
            if clear:
                critic.zero_grad()
            apex_backward(critic(torch.ones(1)) / 64, optimizers[1])
            optimizers[1].step()
            critic.zero_grad()
            generator.zero_grad()
            apex_backward(critic(generator(torch.ones(1))) / 64, optimizers[0])
            optimizers[0].step()
        return [model.weight.float() for model in models]

    torch.testing.assert_close(run(opt_level=level), run(enabled=False), rtol=0, atol=5e-4)


def test_gradients_from_another_scale_are_refused():
    first, second = ones(), ones()
    optimizers = [TorchAMPOptimizer(torch.optim.SGD([weight], 0.5)) for weight in (first, second)]
    optimizers[1].step()  # With no gradients there is nothing to get wrong.
    optimizers[0].backward(first + second)
    with pytest.raises(RuntimeError, match="set up together"):
        optimizers[1].step()
    assert second == 1


def test_unscaling_through_the_scaler_happens_once():
    weight = ones()
    optimizer = TorchAMPOptimizer(torch.optim.SGD([weight], 0.5))
    optimizer.backward(weight.sum())
    assert optimizer.clip_grad_norm(nn.ParameterList([weight]), 0) is None
    assert weight.grad == 1
    optimizer.scaler.unscale_(optimizer.optim)
    optimizer.scaler.unscale_(optimizer)
    optimizer.step()
    assert weight == 0.5


def test_endless_overflow_ends_in_advice_and_the_scale_stays_usable():
    weight = ones()
    optimizer = TorchAMPOptimizer(torch.optim.SGD([weight], 0.5))
    for _ in range(4):
        for _ in range(49):
            take_step(optimizer, weight, math.nan)
        with pytest.raises(ampcourse.LossScaleError, match=r"50 steps in a row.*try bfloat16"):
            take_step(optimizer, weight, math.nan)
    assert optimizer.scaler.get_scale() == 2**-24
    take_step(optimizer, weight)
    assert weight == 0.5


def test_plain_and_wrapped_states_load_into_each_other():
    weight = ones()
    plain = torch.optim.Adam([weight])
    wrapped = TorchAMPOptimizer(torch.optim.Adam([weight]), init_scale=8)
    take_step(wrapped, weight)
    plain.load_state_dict(wrapped.state_dict())
    fresh = TorchAMPOptimizer(torch.optim.Adam([weight]), init_scale=2)
    fresh.load_state_dict(plain.state_dict())
    assert (fresh.state[weight]["step"], fresh.scaler.get_scale()) == (1, 8)
    fresh.load_state_dict(torch.optim.Adam([weight]).state_dict())
    assert (fresh.state, fresh.scaler.get_scale()) == ({}, 8)
    with pytest.raises(ValueError, match="Upgrade ampcourse"):
        fresh.load_state_dict(wrapped.state_dict() | {"ampcourse_format": 99})


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_copy_trains_on_its_own(level, duplicate):
    def train(model, optimizer):
        optimizer.zero_grad()
        apex_backward(model(torch.ones(2, 3)).mean() / 4, optimizer)
        optimizer.step()
        return copy.deepcopy(model.state_dict())

    model = nn.Linear(3, 3)
    original = amp.initialize(model, torch.optim.Adam(model.parameters()), opt_level=level)
    torch.optim.lr_scheduler.StepLR(original[1], 1)
    before = train(*original)
    after = train(*duplicate(original))
    assert_identical(model.state_dict(), before)
    assert not torch.equal(after["bias"], before["bias"])
    assert_identical(train(*original), after)


def test_closures_and_hooks():
    weight, steps = ones(), []
    optimizer = TorchAMPOptimizer(torch.optim.SGD([weight], 0.5))
    optimizer.register_step_post_hook(lambda *_: steps.append(weight.item()))
    take_step(optimizer, weight, math.inf)
    optimizer.zero_grad()
    assert optimizer.step(lambda: optimizer.backward(weight.sum()) or "loss") == "loss"
    assert steps == [0.5]
    with pytest.raises(TypeError, match="LBFGS"):
        TorchAMPOptimizer(torch.optim.LBFGS([weight])).step(weight.sum)


@pytest.mark.parametrize(
    "setting",
    [
        {"init_scale": -1},
        {"init_scale": math.nan},
        {"growth_factor": 1},
        {"backoff_factor": 0},
        {"growth_interval": 0.5},
    ],
    ids=str,
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        TorchAMPOptimizer(torch.optim.SGD([ones()]), **setting)
