"""Lesson 15's solutions against torch.amp and torch.utils.checkpoint, on the small GPT."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import ampcourse
from ampcourse.models import SmallGPT
from ampcourse.numerics.formats import SIXTEEN_BITS
from tests.course.solutions import define


@pytest.fixture(autouse=True)
def gpu_arithmetic():
    with ampcourse.emulate_gpu():
        torch.manual_seed(0)
        yield


def autocast(dtype):
    return torch.autocast("cpu", dtype, enabled=dtype is not None)


def result_and_gradients(function, inputs, dtype, weights=()):
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    for weight in weights:
        weight.grad = None
    with autocast(dtype):
        result = function(*leaves)
    result.backward(torch.linspace(-1, 1, result.numel()).view_as(result).to(result.dtype))
    return [result, *(tensor.grad for tensor in (*leaves, *weights))]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def decorated_matmul(cast_inputs=None):
    class Matmul(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu", cast_inputs=cast_inputs)
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return a @ b

        @staticmethod
        @torch.amp.custom_bwd(device_type="cpu")
        def backward(ctx, gradient):
            a, b = ctx.saved_tensors
            return gradient @ b.T, a.T @ gradient

    return Matmul.apply


@pytest.mark.parametrize("in_a_block", [False, True])
def test_fresh_steps_train_as_the_usual_amp_loop_does(in_a_block):
    batches = list(ampcourse.data.batches(ampcourse.data.text_windows(context=16)[0], 2, 4))
    ours = SmallGPT(width=16, depth=1)
    usual, expected = copy.deepcopy(ours), []
    optimizer = torch.optim.AdamW(usual.parameters(), lr=0.01)
    for tokens, targets in batches:
        optimizer.zero_grad()
        with autocast(torch.bfloat16):
            loss = F.cross_entropy(usual(tokens).flatten(0, 1), targets.flatten())
        loss.backward()
        optimizer.step()
        expected.append(loss.item())

    arguments = ours, torch.optim.AdamW(ours.parameters(), lr=0.01), batches
    fresh_steps = define("fresh_steps")
    if in_a_block:
        fresh_steps = autocast(torch.bfloat16)(fresh_steps)
    assert fresh_steps(*arguments) == expected
    assert_identical(ours.state_dict(), usual.state_dict())


@pytest.mark.parametrize("dtype", SIXTEEN_BITS)
def test_the_island_computes_as_custom_fwd_does_with_cast_inputs(dtype):
    class Product(nn.Module):
        def forward(self, a, b):
            return a @ b

    inputs = torch.randn(9, 33).to(dtype), torch.randn(33, 7).to(dtype)
    in_fp32 = decorated_matmul(cast_inputs=torch.float32)
    torch.testing.assert_close(
        result_and_gradients(define("Fp32Island")(Product()), inputs, dtype),
        result_and_gradients(lambda a, b: in_fp32(a, b).to(dtype), inputs, dtype),
    )


def test_the_island_cures_a_rotary_layer_that_uses_a_matrix_product():
    class AsProduct(nn.Module):
        def forward(self, x, positions):
            first, second = x.float().chunk(2, dim=-1)
            angles = positions[:, None].float() @ 10_000 ** -(torch.arange(8)[None] / 8)
            cos, sin = angles.float().cos(), angles.float().sin()
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    x, positions = torch.randn(2, 4, 64, 16).bfloat16(), torch.arange(4096, 4160)
    expected = SmallGPT().blocks[0].attention.rotary(x, positions)
    with autocast(torch.bfloat16):
        assert (AsProduct()(x, positions) - expected).abs().max() > 1
        torch.testing.assert_close(define("Fp32Island")(AsProduct())(x, positions), expected)


@pytest.mark.parametrize("dtype", [None, *SIXTEEN_BITS])
def test_amp_matmul_is_the_decorated_function_and_the_built_in_product(dtype):
    inputs = torch.randn(9, 33), torch.randn(33, 7)
    ours = result_and_gradients(define("AmpMatmul").apply, inputs, dtype)
    assert_identical(ours, result_and_gradients(decorated_matmul(), inputs, dtype))
    built_in = result_and_gradients(torch.matmul, inputs, dtype)
    torch.testing.assert_close(ours, built_in, rtol=torch.finfo(ours[0].dtype).eps, atol=1e-5)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("dtype", [None, *SIXTEEN_BITS])
def test_typed_checkpoint_is_torchs_checkpoint_on_a_gpt_block(dtype, reentrant):
    block, typed = SmallGPT.pretrained().blocks[0], define("TypedCheckpoint")
    arguments = (torch.randn(2, 16, 64), torch.arange(16)), dtype, list(block.parameters())
    ours = result_and_gradients(lambda *inputs: typed.apply(block, *inputs), *arguments)
    theirs = result_and_gradients(
        lambda *inputs: checkpoint(block, *inputs, use_reentrant=reentrant), *arguments
    )
    assert_identical(ours, theirs)
    assert_identical(ours, result_and_gradients(block, *arguments))
