"""The wrappers with pretrained-style models, fused optimizers and sharded weights."""

import copy
import inspect
import math
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from transformers import GPT2Config, GPT2LMHeadModel
from transformers.utils import find_labels

import ampcourse
from ampcourse import KahanUpdates, StochasticUpdates, TorchAMPModel, TorchAMPOptimizer
from benchmarks.allocator import peak_bytes
from benchmarks.waits import count_waits
from tests.precision.loops import assert_identical, through_a_file

pytestmark = pytest.mark.usefixtures("emulated")
BF16 = torch.bfloat16


def test_trainable_fp16_weights_are_refused_where_the_update_would_be_nan():
    model = nn.Linear(2, 2).half()
    with pytest.raises(ValueError, match=r"weight is trained.*AdamW's eps of 1e-08.*model.float"):
        ampcourse.convert_to_torch_amp(model, torch.optim.AdamW(model.parameters()))
    with pytest.warns(UserWarning, match="small updates are lost"):
        ampcourse.convert_to_torch_amp(model, torch.optim.SGD(model.parameters()))
    adapted = nn.Sequential(model.requires_grad_(False), nn.Linear(2, 2))
    ampcourse.convert_to_torch_amp(adapted, torch.optim.AdamW(adapted.parameters()))


@pytest.mark.parametrize(
    "duplicate", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_the_wrapper_generates_in_16_bits_and_shows_its_models_signature(duplicate):
    plain = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1))
    model, seen = duplicate(TorchAMPModel(plain, BF16)), set()
    model.lm_head.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    model.generate(torch.ones(1, 2).long(), max_new_tokens=2)
    assert seen == {BF16}
    assert isinstance(model, TorchAMPModel)
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    assert find_labels(type(model)) == ["labels"]


def test_set_precision_takes_a_list():
    model = nn.Sequential(nn.Linear(1, 1), nn.ReLU(), nn.Linear(1, 1), nn.Tanh())
    assert ampcourse.set_precision(model, ["0", nn.Tanh, "0"], "fp32") == ["0", "3"]
    with pytest.raises(ValueError, match='No module matches "9"'):
        ampcourse.set_precision(model, ["2", "9"], "fp32")
    assert list(ampcourse.precision_plan(model)) == ["0", "3"]


def test_a_fused_step_does_not_wait_for_the_device():
    weight = nn.Parameter(torch.ones(4))
    optimizer = TorchAMPOptimizer(torch.optim.AdamW([weight], fused=True))

    def step(factor=1.0):
        optimizer.zero_grad()
        optimizer.backward(weight.sum() * factor)
        optimizer.clip_grad_norm(nn.ParameterList([weight]), 1.0)
        optimizer.step()

    step()
    before = weight.clone()
    assert count_waits(lambda: step(math.inf)) == 0
    assert torch.equal(weight, before)
    assert count_waits(step) == 0
    assert count_waits(lambda: optimizer.skipped_steps) == 1
    assert (optimizer.skipped_steps, optimizer.step_was_skipped) == (1, False)
    with pytest.raises(ampcourse.LossScaleError, match="50 steps in a row"):
        for _ in range(50):
            step(math.nan)


def test_torchs_distributed_state_dict_keeps_the_loss_scale():
    def start(scale):
        model = nn.Linear(2, 2)
        return model, TorchAMPOptimizer(torch.optim.AdamW(model.parameters()), scale)

    (model, optimizer), (twin, resumed) = start(8.0), start(1024.0)
    optimizer.backward(model(torch.ones(2)).sum())
    optimizer.step()
    weights, state = through_a_file(get_state_dict(model, optimizer))
    set_state_dict(twin, resumed, model_state_dict=weights, optim_state_dict=state)
    assert resumed.scaler.state_dict() == optimizer.scaler.state_dict()
    assert_identical(resumed.state_dict()["state"], optimizer.state_dict()["state"])


def trained(wrap, make=torch.optim.AdamW, steps=3, dtype=BF16):
    torch.manual_seed(0)
    shapes = [(1500, 400), (7,), (), (30, 30)]  # The first is stepped in slices.
    weights = [nn.Parameter(torch.randn(shape).to(dtype)) for shape in shapes]
    optimizer = wrap(make(weights, lr=1e-3))
    for _ in range(steps):
        optimizer.zero_grad()
        optimizer.backward(sum(weight.float().square().sum() for weight in weights) / 64)
        optimizer.clip_grad_norm(nn.ParameterList(weights), 1.0)
        optimizer.step()
    return weights, optimizer.state_dict()["state"]


@pytest.mark.parametrize("wrapper", [KahanUpdates, StochasticUpdates])
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (torch.optim.AdamW, {}),
        (torch.optim.AdamW, {"state_dtype": BF16}),
        (torch.optim.NAdam, {"loss_scale": 128}),
        (torch.optim.Adafactor, {}),
        (lambda weights, lr: torch.optim.SGD(weights, lr, momentum=0.9), {"state_dtype": BF16}),
        (lambda weights, lr: torch.optim.Adam(weights, lr, fused=True), {}),
    ],
)
def test_stepping_in_pieces_gives_what_one_step_of_all_gives(wrapper, make, options):
    dtype = torch.float16 if "loss_scale" in options else BF16
    assert_identical(
        trained(lambda plain: wrapper(plain, **options), make, dtype=dtype),
        trained(lambda plain: wrapper(plain, **options, in_pieces=False), make, dtype=dtype),
    )


@pytest.mark.parametrize("wrapper", [KahanUpdates, StochasticUpdates])
def test_a_second_moment_in_bf16_decays_and_resumes(wrapper):
    def start():
        weight = nn.Parameter(torch.zeros(2000, dtype=BF16))
        return weight, wrapper(torch.optim.Adam([weight]), state_dtype="bf16")

    def step(weight, optimizer, slope):
        (weight * slope).sum().backward()
        optimizer.step()

    (weight, optimizer), (twin, resumed) = start(), start()
    for number in range(301):
        step(weight, optimizer, 1.0 if number == 0 else 0.0)
    saved = through_a_file(optimizer.state_dict())
    moment = saved["state"][0]["exp_avg_sq"]
    assert moment.dtype == BF16
    assert moment.float().mean().item() == pytest.approx(1e-3 * 0.999**300, rel=0.01)
    twin.data.copy_(weight)
    resumed.load_state_dict(saved)
    step(weight, optimizer, 1.0)
    step(twin, resumed, 1.0)
    assert_identical(
        (twin, resumed.state_dict()["state"]), (weight, optimizer.state_dict()["state"])
    )
    with pytest.raises(ValueError, match="square of a gradient"):
        wrapper(torch.optim.Adam([weight]), state_dtype=torch.float16)


def test_a_step_holds_no_fp32_copy_of_all_the_weights():
    def peak(**options):
        def run():
            weights = [nn.Parameter(torch.ones(10_000, dtype=BF16)) for _ in range(64)]
            optimizer = KahanUpdates(torch.optim.SGD(weights), **options)
            sum(weight.sum() for weight in weights).backward()
            optimizer.step()

        return peak_bytes(run) / 640_000

    assert peak() < 7 < 12 <= peak(in_pieces=False)


def train_sharded():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    means = []
    for wrapper in (KahanUpdates, StochasticUpdates):
        for state_dtype in (None, BF16):
            model = nn.Linear(65, 33, bias=False, dtype=BF16)
            nn.init.ones_(model.weight)
            model.one_row = nn.Parameter(torch.ones(1, 33, dtype=BF16))  # Rank 1's shard is empty.
            model.register_forward_hook(lambda layer, _, output: output + layer.one_row)
            fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
            plain = torch.optim.Adam(model.parameters(), 1e-3)
            optimizer = wrapper(plain, state_dtype=state_dtype)
            for _ in range(20):
                model(torch.ones(65, dtype=BF16)).sum().backward()
                optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
            means.append(model.weight.full_tensor().float().mean().item())
            assert model.one_row.full_tensor().float().mean() < 0.99
    return means


def test_sharded_weights_get_their_small_updates():
    first, second = ampcourse.run_on_ranks(train_sharded, timeout=120)
    assert first == second == pytest.approx([0.98] * 4, abs=2e-3)
