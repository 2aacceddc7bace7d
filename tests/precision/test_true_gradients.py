"""Test that people's existing lines see the true gradients between backward and the step."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import ampcourse
from ampcourse import KahanUpdates, MasterWeights, StochasticUpdates, TorchAMPOptimizer, amp
from tests.precision.loops import apex_backward, assert_identical

pytestmark = pytest.mark.usefixtures("emulated")
FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
SLOPES = torch.tensor([3.0, 4.0])


def zeros(dtype=FP32):
    model = nn.Linear(2, 1, bias=False, dtype=dtype)
    nn.init.zeros_(model.weight)
    return model, torch.optim.SGD(model.parameters(), 1.0)


def loss_of(model, factor=1.0):
    return model(SLOPES.to(model.weight.dtype)).float().sum() * factor


def wrapped(wrapper, dtype, scale):
    model, optimizer = zeros(dtype)
    return model, wrapper(optimizer, scale)


def apex(level):
    return amp.initialize(*zeros(), opt_level=level, loss_scale=128)


SET_UPS = {
    "TorchAMPOptimizer": lambda: wrapped(TorchAMPOptimizer, FP32, 128.0),
    "O1": lambda: apex("O1"),
    "O2": lambda: apex("O2"),
    "MasterWeights fp16": lambda: wrapped(MasterWeights, FP16, 128),
    "MasterWeights bf16": lambda: wrapped(MasterWeights, BF16, None),
    "KahanUpdates bf16": lambda: wrapped(KahanUpdates, BF16, None),
    "KahanUpdates bf16, scaled": lambda: wrapped(KahanUpdates, BF16, 128),
    "StochasticUpdates bf16": lambda: wrapped(StochasticUpdates, BF16, None),
}


def halve_by_replacing(weights):
    for weight in weights:
        weight.grad = (weight.grad / 2).to(weight.grad.dtype)


# Each line, and what is left of the gradient (3, 4) after it
LINES = {
    "clip_grad_norm_": (lambda weights: clip_grad_norm_(weights, 2.5), [1.5, 2]),
    "clip_grad_value_": (lambda weights: clip_grad_value_(weights, 3.5), [3, 3.5]),
    "through .data": (lambda weights: [w.grad.data.add_(1) for w in weights], [4, 5]),
    "a new tensor": (halve_by_replacing, [1.5, 2]),
}


@pytest.mark.parametrize("through", ["model", "param_groups"])
@pytest.mark.parametrize("line", LINES)
@pytest.mark.parametrize("set_up", SET_UPS)
def test_stock_lines_work_on_the_true_gradients(set_up, line, through):
    (model, optimizer), (change, left) = SET_UPS[set_up](), LINES[line]
    for _ in range(2):
        optimizer.backward(loss_of(model, 0.5))
    weights = (
        list(model.parameters()) if through == "model" else optimizer.param_groups[0]["params"]
    )
    assert weights[0].grad.tolist() == [[3, 4]]
    change(weights)
    optimizer.step()
    assert (-model.weight).tolist() == [pytest.approx(left, rel=1e-5)]


@pytest.mark.parametrize("set_up", SET_UPS)
def test_a_step_hook_sees_the_true_gradients_once(set_up):
    (model, optimizer), seen = SET_UPS[set_up](), []
    optimizer.register_step_pre_hook(lambda *_: seen.append(model.weight.grad.tolist()))
    optimizer.register_step_post_hook(lambda *_: seen.append(model.weight.tolist()))
    optimizer.backward(loss_of(model))
    optimizer.step()
    assert seen == [[[3, 4]], [[-3, -4]]]


@pytest.mark.parametrize("wrapper", [KahanUpdates, StochasticUpdates])
def test_fp16_gradients_that_carry_the_scale_raise_when_they_are_touched(wrapper):
    model, optimizer = wrapped(wrapper, FP16, 128)
    optimizer.backward(loss_of(model))
    for change, _ in LINES.values():
        with pytest.raises(RuntimeError, match=r"optimizer\.clip_grad_norm"):
            change(list(model.parameters()))
    assert optimizer.clip_grad_norm(model, 2.5) == 5
    optimizer.unscale()
    assert model.weight.grad.tolist() == [[1.5, 2]]
    optimizer.step()
    assert model.weight.tolist() == [[-1.5, -2]]


def test_a_plain_backward_pass_cannot_be_added_to_scaled_fp16_gradients():
    model, optimizer = wrapped(KahanUpdates, FP16, 128)
    optimizer.backward(loss_of(model))
    with pytest.raises(RuntimeError, match=r"optimizer\.(backward|clip_grad_norm)"):
        loss_of(model).backward()
        optimizer.step()
    assert not model.weight.any()


def test_inputs_and_the_weights_of_other_optimizers_get_true_gradients_too():
    (model, optimizer), x = SET_UPS["TorchAMPOptimizer"](), SLOPES.clone().requires_grad_()
    temperature = nn.Parameter(torch.ones(()))
    for _ in range(2):
        optimizer.backward(model(x).sum() + 3 * temperature + 5 * x.sum())
    assert (temperature.grad.item(), x.grad.tolist()) == (6, [10, 10])


def test_a_loop_that_drops_each_batch_with_a_bad_norm_still_gets_a_usable_scale():
    model, optimizer = wrapped(MasterWeights, FP16, "dynamic")
    for _ in range(4):
        optimizer.zero_grad()
        optimizer.backward(loss_of(model))
        if clip_grad_norm_(model.parameters(), 100).isfinite():
            optimizer.step()
    assert (optimizer.scaler.get_scale(), model.weight.tolist()) == (2**13, [[-3, -4]])


@pytest.mark.parametrize("set_up", ["TorchAMPOptimizer", "O2", "MasterWeights fp16"])
def test_an_overflow_that_is_added_after_the_check_skips_the_step(set_up):
    model, optimizer = SET_UPS[set_up]()
    optimizer.backward(loss_of(model))
    loss_of(model, math.inf).backward()
    optimizer.step()
    assert optimizer.step_was_skipped and not model.weight.any()


def on_each_rank():
    rank = dist.get_rank()
    by_hand, optimizer = SET_UPS["TorchAMPOptimizer"]()
    optimizer.backward(loss_of(by_hand, math.inf if rank else 1))
    dist.all_reduce(by_hand.weight.grad.data)
    optimizer.step()

    model, optimizer = apex("O2")
    parallel = DistributedDataParallel(model)
    with parallel.no_sync():  # Without `delay_unscale=True`
        apex_backward(parallel(SLOPES).sum() * (1 + 2 * rank), optimizer)
    apex_backward(parallel(SLOPES).sum(), optimizer)
    optimizer.step()
    return by_hand.weight.tolist(), model.weight.tolist()


@pytest.mark.slow
def test_ranks_agree_when_they_average_by_hand_or_accumulate_under_o2():
    assert ampcourse.run_on_ranks(on_each_rank, timeout=100) == [([[0, 0]], [[-9, -12]])] * 2


@pytest.mark.parametrize("wrapper", [MasterWeights, KahanUpdates, StochasticUpdates])
def test_a_write_through_data_is_kept(wrapper):
    model, optimizer = wrapped(wrapper, BF16, None)
    for _ in range(2):
        loss_of(model).backward()
        optimizer.step()
        model.weight.data.clamp_(min=-1)  # As a WGAN's critic does
    loss_of(model).backward()
    optimizer.step()
    assert model.weight.tolist() == [[-4, -5]]


@pytest.mark.parametrize("accident", [math.nan, math.inf, 1.001e20])
@pytest.mark.parametrize("wrapper", [MasterWeights, KahanUpdates, StochasticUpdates])
def test_loading_good_weights_cures_a_bad_step(wrapper, accident):
    model, optimizer = wrapped(wrapper, BF16, None)
    good = copy.deepcopy(model.state_dict())
    (model.weight.float() * accident).sum().backward()
    model.weight.grad[0, 1] /= 3
    optimizer.param_groups[0]["lr"] = 0.7
    optimizer.step()
    model.load_state_dict(good)
    optimizer.param_groups[0]["lr"] = 1.0
    loss_of(model).backward()
    optimizer.step()
    assert_identical(model.weight.detach(), -SLOPES[None].bfloat16())


def test_an_optimizer_that_accelerate_has_prepared_is_refused():
    accelerate = pytest.importorskip("accelerate")
    optimizer = accelerate.Accelerator(cpu=True).prepare(zeros(BF16)[1])
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    with pytest.raises(RuntimeError, match="Wrap the plain optimizer first"):
        KahanUpdates(optimizer)


def test_a_deep_copy_under_o2_in_bf16_trains_like_the_original():
    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    original = amp.initialize(model, optimizer, opt_level="O2", dtype=torch.bfloat16)
    pairs = [original, copy.deepcopy(original)]
    for model, optimizer in pairs:
        model(torch.ones(4)).sum().backward()
        torch.nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1.0)
        optimizer.step()
    assert torch.equal(pairs[0][0].weight, pairs[1][0].weight)
