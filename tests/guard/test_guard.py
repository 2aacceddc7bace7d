import copy
import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from ampcourse import Guard, NonFiniteError, TorchAMPModel, amp, precision_plan, set_precision
from tests.doctor.overflowing import Labelled, MaskedAttention, Residual, batch, gain, loud_pair
from tests.precision.loops import assert_identical
from tests.training.problems import train

pytestmark = pytest.mark.usefixtures("emulated")
FP32 = torch.float32


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "host", [TorchAMPModel, lambda m: amp.initialize(m, opt_level="O2"), nn.Module.half]
)
def test_it_promotes_the_origin_and_follows_the_large_values(host, mode, device, caplog):
    model = host(loud_pair().to(device))
    x = batch(100).to(device, next(model.parameters()).dtype)
    twin, guard = copy.deepcopy(model), Guard(model)
    torch.manual_seed(3)
    with mode():
        output = guard(lambda: model(x))
    random_state = torch.get_rng_state()
    assert precision_plan(model) == {"up": FP32, "down": FP32}
    assert caplog.messages == guard.events
    assert len(guard.events) == 1
    assert guard.events[0].startswith("Guard promoted up, down to float32, because ")
    assert "gave inf or NaN in float16 in up" in guard.events[0]

    # The result, the buffers and the random state are those of one clean pass.
    set_precision(twin, "up", FP32)
    set_precision(twin, "down", FP32)
    torch.manual_seed(3)
    with mode():
        assert_identical(output, twin(x))
    assert_identical(model.state_dict(), twin.state_dict())
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_healthy_step_runs_once_and_waits_for_the_device_once():
    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += func is torch.ops.aten._local_scalar_dense.default
            return func(*args, **kwargs or {})

    model, calls = TorchAMPModel(loud_pair()[2:]), []
    model.model.register_buffer("mask", torch.tensor([-math.inf, 0]))
    guard = Guard(model)
    guard(lambda: model(batch(1)))  # The first step learns that the mask is intended.
    for fn in (lambda: model(batch(1)), lambda: {"out": model(batch(1)), "n": 3}):
        with Reads() as reads:
            guard(lambda fn=fn: calls.append(1) or fn())
        assert reads.count == 1
    assert (len(calls), precision_plan(model)) == (2, {})


class Rescaled(nn.Sequential):
    def forward(self, x):
        y = super().forward(x)
        return y / y.amax()


def underflowing():
    layers = [gain(1), gain(1e-5), gain(1e-6)]
    for layer in layers:
        nn.init.zeros_(layer.bias)
    return Rescaled(*layers)


@pytest.mark.parametrize(
    ("build", "promoted"),
    [
        (lambda: nn.Sequential(MaskedAttention(0.01), gain(3000), nn.LayerNorm(4)), ["1"]),
        (lambda: nn.Sequential(gain(1), MaskedAttention(3), gain(1)), ["1"]),
        (lambda: nn.Sequential(gain(1), Residual(), gain(1)), ["1.right"]),
        (lambda: nn.Sequential(gain(3000), nn.Tanh(), gain(1e5), nn.LayerNorm(4)), ["2"]),
        (underflowing, ["2"]),
    ],
    ids=["after a mask", "inside masked attention", "a sum", "after a harmless inf", "0 / 0"],
)
def test_it_promotes_the_smallest_part(build, promoted):
    model = TorchAMPModel(build())
    assert math.isfinite(Guard(model)(lambda: model(batch(100)).float().sum().item()))
    assert list(precision_plan(model)) == promoted


def test_a_buffer_that_breaks_behind_a_finite_loss():
    class Peak(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            self.peak = torch.maximum(self.peak, y.detach().max())
            return y.tanh()

    layer = Peak(4, 4)
    layer.register_buffer("peak", torch.zeros(()))
    layer.weight.data = gain(3000).weight.data
    model = TorchAMPModel(nn.Sequential(gain(1), layer))
    Guard(model)(lambda: model(batch(100)).sum())
    assert 65504 < layer.peak < math.inf
    assert list(precision_plan(model)) == ["1"]


def test_an_overflow_in_the_loss_that_the_last_layer_cures():
    model = nn.Sequential(gain(1), gain(10)).half()
    assert Guard(model)(lambda: model(batch(100).half()).square().mean()) > 65504
    assert list(precision_plan(model)) == ["1"]


def test_it_overrules_a_16_bit_setting_and_heals_a_compiled_model():
    torch.compiler.reset()
    model = loud_pair()
    set_precision(model, "up", torch.float16)
    compiled = torch.compile(model, backend="aot_eager")
    Guard(compiled)(lambda: compiled(batch(100)).sum()).backward()
    assert precision_plan(model) == {"up": FP32}
    assert model.first.weight.grad.isfinite().all()


def spoiled(value):
    x = batch(1)
    x[2, 1] = value
    return x


@pytest.mark.parametrize(
    ("x", "loss", "reason", "words"),
    [
        (spoiled(math.nan), torch.sum, "input", "input is not finite"),
        (spoiled(-math.inf), torch.sum, "input", "input is not finite"),
        (batch(100), lambda out: (-out.abs().float()).log().sum(), "fp32", "fp32 too.*log"),
        (batch(1), lambda out: (out.half() + 300).square().sum(), "outside", "outside the model"),
    ],
)
def test_what_no_promotion_cures_leaves_everything_as_it_was(x, loss, reason, words):
    model = TorchAMPModel(loud_pair())
    set_precision(model, "head", torch.bfloat16)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with pytest.raises(NonFiniteError, match=words) as error:
        Guard(model)(lambda: loss(model(x)))
    assert error.value.reason == reason
    assert precision_plan(model) == {"head": torch.bfloat16}
    assert_identical(model.state_dict(), state)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_broken_weights_half_statistics_and_a_function_that_draws_batches():
    def reason(model, fn):
        with pytest.raises(NonFiniteError) as error:
            Guard(model)(fn)
        return error.value.reason

    norm, broken, layer = nn.BatchNorm1d(4).half(), gain(math.nan), gain(1)
    assert reason(norm, lambda: norm(5000 * torch.randn(8, 4).half())) == "fixed_type"
    assert reason(broken, lambda: broken(batch(1))) == "state"
    batches = iter([spoiled(math.nan), batch(1)])
    assert reason(layer, lambda: layer(next(batches))) == "not_repeatable"


def test_the_runner_heals_skips_bad_data_and_keeps_the_plan(tmp_path):
    def parts():
        model, labels = loud_pair(), torch.arange(8) % 3
        loader = [(x, labels) for x in (batch(1), spoiled(math.nan), batch(100), batch(1))]
        optimizer = torch.optim.SGD(model.parameters(), 1e-9)
        return {
            "model": model,
            "criterion": nn.CrossEntropyLoss(),
            "optimizer": optimizer,
            "loaders": {"train": loader},
        }

    with pytest.raises(NonFiniteError, match="guard=True"):
        train(parts(), fp16=True)
    runner = train(parts(), fp16=True, guard=True, logdir=tmp_path)
    assert runner.epoch_metrics["skipped_batches"] == 1
    assert math.isfinite(runner.epoch_metrics["train_loss"])
    resumed = train(parts(), fp16=True, resume=tmp_path / "checkpoints" / "last_full.pth")
    assert precision_plan(resumed.model) == {"up": FP32, "down": FP32}


@pytest.mark.slow
def test_flan_t5_small(t5):
    from examples.heal_t5 import heal_and_fine_tune

    result = heal_and_fine_tune(steps=4)
    assert math.isnan(result["fp16"])
    assert result["guarded"] == pytest.approx(result["fp32"], rel=0.01)
    assert 1 <= len(result["plan"]) <= 4
    assert result["fine-tuned"] < 0.8 * result["guarded"]


def test_it_follows_a_batch_that_is_a_tensor_subclass():
    model, x = TorchAMPModel(loud_pair()), batch(100).as_subclass(Labelled)
    guard = Guard(model)
    guard(lambda: model(x))
    assert "addmm gave inf or NaN in float16 in up" in guard.events[0]
    x[0, 0] = math.nan
    with pytest.raises(NonFiniteError, match="The input is not finite"):
        guard(lambda: model(x))
