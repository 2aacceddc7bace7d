"""Compare each quantiser with the library that people use for it."""

import math

import pytest
import torch

from ampcourse import nf4_values, quantise

SCHEMES = ("int8", "nf4", "mxfp4", "nvfp4")


@pytest.fixture(params=[torch.float32, torch.bfloat16])
def x(request):
    """Rows of very different sizes, with outliers and a block of zeros."""
    values = torch.randn(128, 256) * torch.logspace(-4, 3, 128)[:, None]
    values[::3, 70] *= 50
    values[5, :64] = 0
    return values.to(request.param)


def test_int8_is_that_of_bitsandbytes(x):
    library = pytest.importorskip("bitsandbytes.functional")
    x = x.float()[6:]
    codes, largest, _ = library.int8_vectorwise_quant(x)
    ours = quantise(x, "int8")
    # It multiplies where we divide, which can tip a tie.
    assert (ours.elements[:, 0] != codes).float().mean() < 0.002
    assert (ours.elements[:, 0] - codes).abs().max() <= 1
    torch.testing.assert_close(ours.scales.flatten() * 127, largest)


def test_nf4_is_that_of_bitsandbytes(x):
    library = pytest.importorskip("bitsandbytes.functional")
    packed, state = library.quantize_4bit(x, blocksize=64, quant_type="nf4")
    ours = quantise(x, "nf4")
    torch.testing.assert_close(nf4_values(), state.code, rtol=0, atol=1e-6)
    torch.testing.assert_close(ours.dequantise(), library.dequantize_4bit(packed, state))
    assert ours.nbytes == packed.nbytes + state.absmax.nbytes


def test_mxfp4_is_that_of_torchao(x):
    library = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    floor = library.ScaleCalculationMode.FLOOR
    theirs = library.MXTensor.to_mx(x, torch.float4_e2m1fn_x2, 32, floor)
    ours = quantise(x, "mxfp4")
    assert torch.equal(ours.dequantise(), theirs.dequantize(x.dtype))
    assert ours.nbytes == theirs.qdata.nbytes + theirs.scale.nbytes


def test_nvfp4_is_that_of_torchao(x):
    library = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = x.float()
    scale = library.per_tensor_amax_to_scale(x.abs().max())
    theirs = library.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale)
    ours = quantise(x, "nvfp4")
    assert torch.equal(ours.scales[..., 0], theirs.scale.float())
    # It multiplies where we divide, which can tip a tie.
    same = torch.isclose(ours.dequantise(), theirs.dequantize(x.dtype), rtol=1e-5, atol=0)
    assert same.float().mean() > 0.999
    assert ours.nbytes == theirs.qdata.nbytes + theirs.scale.nbytes + scale.nbytes


@pytest.mark.parametrize("scheme", SCHEMES)
def test_it_keeps_shape_type_and_device_and_zeros(scheme, device):
    x = torch.randn(2, 64, 3, dtype=torch.float16, device=device).transpose(1, 2).requires_grad_()
    back = quantise(x, scheme).dequantise()
    assert (back.shape, back.dtype, back.device) == (x.shape, x.dtype, x.device)
    assert 0 < (back - x).norm() / x.norm() < 0.15
    torch.testing.assert_close(back.cpu(), quantise(x.cpu(), scheme).dequantise())
    assert not quantise(0 * x, scheme).dequantise().any()


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_bad_value_is_never_hidden(scheme, bad):
    x = torch.ones(2, 64)
    x[0, 0] = bad
    back = quantise(x, scheme).dequantise()
    assert back[0, :16].isnan().all() and back[1].isnan().all() == (scheme == "nvfp4")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((torch.ones(64), "nf8"), 'Did you mean "nf4"'),
        ((torch.ones(2, 48), "mxfp4"), "no multiple of the block size 32"),
        ((torch.ones(64), "int8", 0), "block size 0"),
        ((torch.ones(64, dtype=torch.int8), "int8"), "floating-point"),
        ((torch.ones(0), "int8"), "not empty"),
    ],
)
def test_bad_input_is_named(arguments, words):
    with pytest.raises(ValueError, match=words):
        quantise(*arguments)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_largest_value_of_a_type_stays_finite(scheme, dtype):
    largest = torch.finfo(dtype).max
    values = torch.tensor([largest, -largest] * 32, dtype=dtype)
    restored = quantise(values, scheme).dequantise()
    # MXFP4's elements end at 6, where the largest value is almost 8 of its scale.
    torch.testing.assert_close(restored, values, rtol=0.26 if scheme == "mxfp4" else 0.01, atol=0)
