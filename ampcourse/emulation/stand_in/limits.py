"""What CUDA's kernels refuse and the CPU's would run, with CUDA's own errors.

Each check gets the operator's arguments after autocast. Sources are files of PyTorch's
aten/src/ATen/native.
"""

import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ampcourse._containers import tensors_in
from ampcourse._torch_internals import has_kernel_for
from ampcourse.emulation.dispatch import Kernel, wrap_cpu_kernels
from ampcourse.emulation.stand_in.places import scalar_type_name, this_thread
from ampcourse.emulation.stand_in.refusals import block_scales_refusal
from ampcourse.emulation.tensor_cores import FOURIER_TRANSFORMS
from ampcourse.numerics.formats import SIXTEEN_BITS

Check = Callable[..., None]


def _not_implemented(kernel: str, tensor: Tensor) -> NotImplementedError:
    return NotImplementedError(f"\"{kernel}\" not implemented for '{scalar_type_name(tensor)}'")


def no_integers(kernel: str, first: Tensor, second: Tensor, *_: Any, **__: Any) -> None:
    is_integer = not (second.dtype.is_floating_point or second.dtype.is_complex)
    if is_integer and first.dtype == second.dtype and second.numel():
        raise _not_implemented(kernel, second)


def no_bf16(kernel: str, gradients: list[Tensor], *_: Any) -> None:
    for gradient in gradients:
        if gradient.dtype == torch.bfloat16:
            raise _not_implemented(kernel, gradient)


def one_type(x: Tensor, *args: Any) -> None:
    for weight in tensors_in(args):
        if weight.dtype != x.dtype and x.numel():
            raise RuntimeError(
                f"expected scalar type {scalar_type_name(x)} but found {scalar_type_name(weight)}"
            )


def fp8_product(left: Tensor, right: Tensor, *args: Any, **_: Any) -> None:
    bias, _result_scale, out_dtype, *_others = (*args[2:], None, None, None)
    _require_fp8(RuntimeError)
    _require_fp8_operands(RuntimeError, left, right, bias, out_dtype)
    _require_scales_that_the_cpu_takes(left, args[:1])


def fp8_product_with_recipes(left: Tensor, right: Tensor, *args: Any, **_: Any) -> None:
    """Check `functional.scaled_mm`, whose errors have the same words and other types."""
    _require_fp8(NotImplementedError)
    _require_fp8_operands(ValueError, left, right, *args[6:8])
    _require_scales_that_the_cpu_takes(left, args[0])


def _require_scales_that_the_cpu_takes(left: Tensor, scales: Sequence[Tensor]) -> None:
    if left.dim() == 2 and scales[0].numel() > max(len(left), 1):
        raise block_scales_refusal()


def _require_fp8(error: type[Exception]) -> None:
    if torch.cuda.get_device_capability() < (8, 9):
        raise error(
            "torch._scaled_mm is only supported on CUDA devices with compute capability >= 9.0 or "
            "8.9, or ROCm MI300+"
        )


def _require_fp8_operands(
    error: type[Exception], left: Tensor, right: Tensor, bias: Tensor | None, out_dtype: Any
) -> None:
    if left.dim() != 2 or right.dim() != 2:
        return  # The CPU has the same error.
    if left.shape[1] % 16:
        raise error(
            "Expected trailing dimension of mat1 to be divisible by 16 but got mat1 shape: "
            f"({left.shape[0]}x{left.shape[1]})."
        )
    if right.shape[0] % 16 or right.shape[1] % 16:
        raise error(f"mat2 shape ({right.shape[0]}x{right.shape[1]}) must be divisible by 16")
    if left.dtype == right.dtype == torch.float8_e5m2:
        raise ValueError("Multiplication of two Float8_e5m2 matrices is not supported")
    if bias is not None and (reason := _why_not_this_bias(bias, out_dtype)):
        raise error(reason)
    if left.numel() and right.numel() and (left.stride(1), right.stride(0)) != (1, 1):
        raise RuntimeError(
            "Only multiplication of row-major and column-major matrices is supported by cuBLASLt"
        )


def _why_not_this_bias(bias: Tensor, out_dtype: Any) -> str:
    if out_dtype == torch.float32:
        return "Bias is not supported when out_dtype is set to Float32"
    if bias.dtype not in SIXTEEN_BITS:
        return f"Bias must be BFloat16 or Half, but got {scalar_type_name(bias)}"
    if out_dtype in SIXTEEN_BITS and bias.dtype != out_dtype:
        needed = (
            "Float16 to compute Half" if out_dtype == torch.half else "BFloat16 to compute BFloat16"
        )
        return f"Bias must be {needed} output, but got {scalar_type_name(bias)}"
    return ""


class _Transform(threading.local):
    is_in_fp16 = False  # The emulation has widened the signal by the time that its sizes are known.


_transform = _Transform()


def _note_the_type(native: Kernel, signal: Tensor, *args: Any, **kwargs: Any) -> Any:
    types = {tensor.dtype for tensor in tensors_in((signal, args))}
    outer, _transform.is_in_fp16 = _transform.is_in_fp16, types <= {torch.float16, torch.complex32}
    try:
        return native(signal, *args, **kwargs)
    finally:
        _transform.is_in_fp16 = outer


def powers_of_two(signal: Tensor, dims: list[int], _: int, last: int | bool) -> None:
    sizes = [signal.shape[dim] for dim in dims]
    if not isinstance(last, bool):  # A transform to real numbers is told its last size.
        sizes[-1] = last
    if _transform.is_in_fp16 and any(size & (size - 1) for size in sizes):
        raise RuntimeError(
            "cuFFT only supports dimensions whose sizes are powers of two when computing in half "
            f"precision, but got a signal size of{sizes}"
        )


def not_deterministic(kernel: str, *_: Any, **__: Any) -> None:
    if not torch.are_deterministic_algorithms_enabled():
        return
    start = f"{kernel} does not have a deterministic implementation, but you set "
    if torch.is_deterministic_algorithms_warn_only_enabled():
        warnings.warn(
            f"{start}'torch.use_deterministic_algorithms(True, warn_only=True)'.", stacklevel=1
        )
    else:
        raise RuntimeError(
            f"{start}'torch.use_deterministic_algorithms(True)'. You can turn off determinism just "
            "for this operation, or you can use the 'warn_only=True' option, if that's acceptable "
            "for your application."
        )


def loss_over_pixels(_x: Tensor, _target: Tensor, _weight: Any, reduction: int, *_: Any) -> None:
    if reduction:  # 0 stands for "none", which adds nothing up.
        not_deterministic("nll_loss2d_forward_out_cuda_template")


_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
LIMITS: dict[str, Check] = {
    "mm mm.out addmm addmm.out addmm_": partial(no_integers, "addmm_cuda"),  # cuda/Blas.cpp
    "bmm bmm.out baddbmm baddbmm.out": partial(no_integers, "baddbmm_cuda"),  # cuda/Blas.cpp
    "addmv addmv.out addmv_": partial(no_integers, "addmv_impl_cuda"),  # cuda/Blas.cpp
    "dot vdot": partial(no_integers, "dot"),  # cuda/Blas.cpp
    _UNSCALE: partial(no_bf16, f"{_UNSCALE}cuda"),  # cuda/AmpKernels.cu
    "native_layer_norm": one_type,  # cuda/layer_norm_kernel.cu
    "native_group_norm": one_type,  # cuda/group_norm_kernel.cu
    "_scaled_mm _scaled_mm.out": fp8_product,  # cuda/ScaledBlas.cpp
    "_fft_r2c _fft_c2r _fft_c2c": powers_of_two,  # cuda/CuFFTPlanCache.h
    "nll_loss2d_forward": loss_over_pixels,  # cuda/NLLLoss2d.cu
}
if has_kernel_for("aten::_scaled_mm_v2", "CPU"):  # Older releases have it only for CUDA.
    LIMITS["_scaled_mm_v2"] = fp8_product_with_recipes  # cuda/ScaledBlas.cpp
# These add with atomics, in any order. The docstring of torch.use_deterministic_algorithms lists
# them. Each has the name by which its error calls it.
NOT_DETERMINISTIC = {
    "_adaptive_avg_pool2d_backward": "adaptive_avg_pool2d_backward_cuda",
    "_adaptive_avg_pool3d_backward": "adaptive_avg_pool3d_backward_cuda",
    "_upsample_bicubic2d_aa_backward": "upsample_bicubic2d_aa_backward_out_cuda",
    "_upsample_bilinear2d_aa_backward": "upsample_bilinear2d_aa_backward_out_cuda",
    "adaptive_max_pool2d_backward": "adaptive_max_pool2d_backward_cuda",
    "avg_pool3d_backward": "avg_pool3d_backward_cuda",
    "fractional_max_pool2d_backward": "fractional_max_pool2d_backward_cuda",
    "fractional_max_pool3d_backward": "fractional_max_pool3d_backward_cuda",
    "grid_sampler_2d_backward": "grid_sampler_2d_backward_cuda",
    "grid_sampler_3d_backward": "grid_sampler_3d_backward_cuda",
    "reflection_pad1d_backward": "reflection_pad1d_backward_out_cuda",
    "reflection_pad3d_backward": "reflection_pad3d_backward_out_cuda",
    "upsample_bicubic2d_backward": "upsample_bicubic2d_backward_out_cuda",
    "upsample_linear1d_backward": "upsample_linear1d_backward_out_cuda",
}


def install(undo: ExitStack) -> None:
    alerts = {name: partial(not_deterministic, said) for name, said in NOT_DETERMINISTIC.items()}
    rules: dict[str, Kernel] = {
        names: partial(_checked, check) for names, check in (LIMITS | alerts).items()
    }
    wrap_cpu_kernels(undo, rules | {FOURIER_TRANSFORMS: _note_the_type})


def _checked(check: Check, native: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    if this_thread.running_on:
        check(*args, **kwargs)
    return native(*args, **kwargs)
