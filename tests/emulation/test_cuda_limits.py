"""What CUDA's kernels refuse, although the CPU's would run it."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.backends import cuda
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from ampcourse import NeedsGPUError, emulate_gpu

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
FLASH, EFFICIENT, CUDNN = (
    getattr(SDPBackend, f"{name}_ATTENTION") for name in ("FLASH", "EFFICIENT", "CUDNN")
)


def unscale(device):
    weight = nn.Parameter(torch.ones(2, device=device, dtype=BF16))
    scaler = torch.GradScaler(device)
    scaler.scale(weight.sum()).backward()
    scaler.unscale_(torch.optim.SGD([weight]))


def product_of_integers(shape):
    return lambda d: torch.ones(shape, device=d).long() @ torch.ones(shape, device=d).long()


def norm_in_fp32(norm):
    return lambda d: norm.to(d)(torch.ones(2, 4, device=d).half())


def backward_in_eval(device):
    nn.LSTM(2, 2).to(device).eval()(torch.ones(3, 2, device=device))[1][0].sum().backward()


def deterministically(function):
    def call(device):
        image = torch.ones(1, 1, 4, 4, device=device, requires_grad=True)
        torch.use_deterministic_algorithms(True)
        try:
            function(image).sum().backward()
        finally:
            torch.use_deterministic_algorithms(False)

    return call


def loss_over_pixels(image, **options):
    return F.cross_entropy(image, torch.zeros_like(image[0]).long(), **options)


def antialiased(image):
    return F.interpolate(image, 2, mode="bilinear", antialias=True)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (unscale, "unscale_cuda\" not implemented for 'BFloat16'"),
        (product_of_integers((2, 2)), "\"addmm_cuda\" not implemented for 'Long'"),
        (product_of_integers((2, 2, 2)), "\"baddbmm_cuda\" not implemented for 'Long'"),
        (product_of_integers((2,)), "\"dot\" not implemented for 'Long'"),
        (norm_in_fp32(nn.LayerNorm(4)), "expected scalar type Half but found Float"),
        (norm_in_fp32(nn.GroupNorm(2, 4)), "expected scalar type Half but found Float"),
        (lambda d: torch.fft.rfft(torch.ones(400, device=d).half()), r"signal size of\[400\]"),
        (lambda d: torch.fft.irfft(torch.ones(4, device=d).half()), r"signal size of\[6\]"),
        (backward_in_eval, "cudnn RNN backward can only be called in training mode"),
        (deterministically(nn.AdaptiveAvgPool2d(3)), "adaptive_avg_pool2d_backward_cuda does not"),
        (deterministically(nn.AdaptiveMaxPool2d(3)), "adaptive_max_pool2d_backward_cuda does not"),
        (deterministically(antialiased), "upsample_bilinear2d_aa_backward_out_cuda does not"),
        (deterministically(loss_over_pixels), "nll_loss2d_forward_out_cuda_template does not"),
    ],
)
def test_only_the_device_refuses(call, words, gpu):
    with pytest.raises(RuntimeError, match=words):
        call("cuda")
    if "signal size" not in words:  # Only the emulation gives the CPU transforms in fp16.
        call("cpu")


def test_the_ways_around_them(gpu):
    half = torch.ones(2, 4, device="cuda").half()
    with torch.autocast("cuda"):
        assert nn.LayerNorm(4).cuda()(half).dtype == FP32
    assert nn.BatchNorm1d(4).cuda()(half).dtype == FP16
    assert torch.fft.rfft(half[:, :3], n=4).shape == (2, 3)
    assert torch.fft.rfft(half[:, :3].float())[0, 0] == 3
    with torch.backends.cudnn.flags(enabled=False):
        backward_in_eval("cuda")
    deterministically(partial(loss_over_pixels, reduction="none"))("cuda")


def scaled_mm(left, right, one, bias):
    return torch._scaled_mm(left, right, one, one, bias, out_dtype=BF16)


def scaled_mm_with_recipes(left, right, one, bias):
    if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_scaled_mm_v2", "CPU"):
        pytest.skip("This release of torch has no such kernel for the CPU.")
    whole = F.ScalingType.TensorWise
    return F.scaled_mm(left, right, one, whole, one, whole, bias=bias, output_dtype=BF16)


@pytest.mark.parametrize("multiply", [scaled_mm, scaled_mm_with_recipes])
def test_a_scale_for_each_block_needs_a_real_gpu(multiply):
    with emulate_gpu(cuda=True, gpu="h100"):
        values = torch.ones(128, 256, device="cuda").to(torch.float8_e4m3fn)
        with pytest.raises(NeedsGPUError, match="scale for each block"):
            multiply(values, values.T, torch.ones(128, 2, device="cuda"), None)


@pytest.mark.parametrize("multiply", [scaled_mm, scaled_mm_with_recipes])
@pytest.mark.parametrize(
    ("name", "inner", "columns", "bias_type", "words"),
    [
        ("a100", 32, 16, None, "compute capability >= 9.0 or 8.9"),
        ("rtx-3090", 32, 16, None, "compute capability >= 9.0 or 8.9"),
        ("h100", 20, 16, None, r"divisible by 16 but got mat1 shape: \(3x20\)"),
        ("h100", 32, 8, None, r"mat2 shape \(32x8\) must be divisible by 16"),
        ("h100", 32, 16, FP32, "Bias must be BFloat16 or Half, but got Float"),
        ("h100", 32, 16, FP16, "Bias must be BFloat16 to compute BFloat16 output, but got Half"),
        ("h100", 32, 16, BF16, None),
        ("l4", 32, 16, None, None),
        ("rtx-5090", 32, 16, None, None),
    ],
)
def test_fp8_products(name, inner, columns, bias_type, words, multiply):
    def product():
        left, right = (torch.ones(n, inner).to("cuda", torch.float8_e4m3fn) for n in (3, columns))
        bias = bias_type and torch.zeros(columns, device="cuda", dtype=bias_type)
        return multiply(left, right.T, torch.ones((), device="cuda"), bias)

    with emulate_gpu(cuda=True, gpu=name):
        if words:
            with pytest.raises((RuntimeError, ValueError), match=words):
                product()
        else:
            assert (product() == inner).all()


@pytest.mark.parametrize(
    ("name", "dtype", "head", "options", "able"),
    [
        ("a100", FP16, 8, {}, [FLASH, EFFICIENT, CUDNN]),
        ("t4", FP16, 8, {}, [EFFICIENT]),
        ("t4", BF16, 8, {}, []),
        ("a100", FP32, 8, {}, [EFFICIENT]),
        ("a100", torch.float64, 8, {}, []),
        ("a100", FP16, 6, {}, [FLASH]),
        ("a100", FP16, 256, {}, [FLASH, EFFICIENT]),
        ("h100", BF16, 264, {}, [EFFICIENT]),
        ("a100", FP16, 8, {"mask": True}, [EFFICIENT, CUDNN]),
        ("a100", FP16, 8, {"is_causal": True}, [EFFICIENT, CUDNN]),
        ("v100", FP16, 8, {}, [EFFICIENT]),
        ("rtx-3090", FP16, 200, {}, [FLASH, EFFICIENT]),
        ("rtx-3090", FP16, 200, {"training": True}, [EFFICIENT]),
        ("l4", FP16, 256, {"training": True}, [FLASH, EFFICIENT]),
        ("l4", FP16, 256, {"training": True, "dropout": 0.5}, [EFFICIENT]),
        ("rtx-5090", FP16, 200, {"training": True}, [EFFICIENT]),
        ("rtx-5090", FP16, 256, {}, [FLASH, EFFICIENT]),
        ("h100", FP16, 200, {}, [FLASH, EFFICIENT, CUDNN]),
        ("h100", FP16, 200, {"training": True}, [FLASH, EFFICIENT]),
        ("b200", FP16, 256, {"training": True}, [FLASH, EFFICIENT, CUDNN]),
        ("b200", FP16, 8, {"queries": 1}, [FLASH, EFFICIENT]),
        ("h100", FP16, 8, {"queries": 1}, [FLASH, EFFICIENT, CUDNN]),
        ("h100", FP16, 8, {"queries": 1, "dropout": 0.5}, [FLASH, EFFICIENT]),
        ("a100", FP32, 8, {"offset": 1}, []),
        ("t4", FP32, 8, {"offset": 1}, [EFFICIENT]),
    ],
)
def test_attention_kernels_of_each_card(name, dtype, head, options, able):
    questions = {
        FLASH: cuda.can_use_flash_attention,
        EFFICIENT: cuda.can_use_efficient_attention,
        CUDNN: cuda.can_use_cudnn_attention,
    }
    with emulate_gpu(cuda=True, gpu=name):
        offset, dropout = options.get("offset", 0), options.get("dropout", 0.0)
        ones = partial(torch.ones, device="cuda", dtype=dtype, requires_grad="training" in options)
        query = ones(1, 2, options.get("queries", 3), offset + head)[..., offset:]
        key = ones(1, 2, 4, head)
        mask = torch.ones(3, 4, device="cuda").bool() if "mask" in options else None
        arguments = query, key, key, mask, dropout, "is_causal" in options
        for kernel, can_use in questions.items():
            assert can_use(cuda.SDPAParams(*arguments, False)) == (kernel in able)
            with sdpa_kernel(kernel):
                if kernel in able:
                    result = F.scaled_dot_product_attention(*arguments)
                    assert dropout or torch.allclose(result, query, atol=1e-3)
                else:
                    with pytest.raises(RuntimeError, match="No available kernel"):
                        F.scaled_dot_product_attention(*arguments)


def test_only_cudnn_groups_keys_and_values_differently(stand_in):
    tensors = [torch.ones(1, heads, 4, 8, device="cuda").half() for heads in (4, 2, 1)]
    call = cuda.SDPAParams(*tensors, None, 0.0, False, True)
    assert cuda.can_use_cudnn_attention(call)
    assert not cuda.can_use_flash_attention(call) and not cuda.can_use_efficient_attention(call)


def test_attention_inside_a_layer_is_judged_after_autocast():
    with emulate_gpu(cuda=True), sdpa_kernel(FLASH):
        layer = nn.TransformerEncoderLayer(16, 2, 16).cuda()
        steps = torch.ones(3, 1, 16, device="cuda")
        with torch.autocast("cuda"):
            assert layer(steps).isfinite().all()
        with pytest.warns(UserWarning, match="Half, BFloat16"), pytest.raises(RuntimeError):
            layer(steps)
