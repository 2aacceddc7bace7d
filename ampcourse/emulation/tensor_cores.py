"""16-bit CPU kernels that work as tensor cores do: 16 bits in, fp32 inside, one rounding out.

Each kernel widens its inputs, which is exact, calls torch's fp32 kernel and rounds the result.
That is also many times faster than the 16-bit kernels of a CPU without 16-bit instructions.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from ampcourse._containers import map_tensors, tensors_in
from ampcourse._torch_internals import (
    has_kernel_for,
    onednn_supports,
    set_onednn_enabled,
    without_cpu_autocast,
)
from ampcourse.emulation.cuda_autocast import RECURRENT_LAYERS
from ampcourse.emulation.dispatch import (
    Kernel,
    aten_operator,
    unseen_by_function_modes,
    wrap_cpu_kernels,
)
from ampcourse.numerics.formats import SIXTEEN_BITS

_ROUNDINGS = {torch.float16: torch.Tensor.half, torch.bfloat16: torch.Tensor.bfloat16}

# With 16-bit instructions, oneDNN runs these with fp32 sums, and faster than fp32.
NATIVE_WITH_HARDWARE = """
    addmm addmm.out addmm_ baddbmm baddbmm.out baddbmm_ bmm bmm.out mm mm.out
    _convolution convolution
"""
# Torch's 16-bit CPU kernels for these round partial results, are slow everywhere, or are missing.
# oneDNN's bf16 convolution_backward can leave junk in the gradients of taps that see only padding.
ALWAYS_WIDENED = f"""
    _addmm_activation _trilinear addbmm addbmm.out addbmm_ addmv addmv.out addmv_ addr addr.out
    addr_ conv_tbc convolution_backward dot mv vdot
    gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell {RECURRENT_LAYERS}
    _upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward _upsample_bilinear2d_aa
    _upsample_bilinear2d_aa_backward multi_margin_loss multi_margin_loss_backward
    multilabel_margin_loss_backward multilabel_margin_loss_forward round.decimals
"""
# CUDA adds these up in fp32. On the CPU a long sum would stall or overflow in 16 bits.
LONG_SUMS = """
    _adaptive_avg_pool3d _embedding_bag_dense_backward avg_pool2d_backward avg_pool3d
    avg_pool3d_backward col2im embedding_dense_backward native_layer_norm_backward prod
    prod.dim_int trace
"""
# CUDA keeps more of these in fp32. Sources are files of PyTorch's aten/src/ATen/native/cuda.
WIDE_INSIDE = (
    "_log_softmax",  # SoftMax.cu: the sum of exponentials
    "nll_loss_forward",  # Loss.cu: the sum, until it is divided by the count
    "logit logit_ logit.out",  # UnarySpecialOpsKernel.cu: 1 - eps
    "logit_backward",  # BinaryMiscBackwardOpsKernels.cu: 1 - eps
)
# cuda/Blas.cpp. With `out_dtype`, these hand over their fp32 sums. The CPU has no such kernels.
WITH_OUT_DTYPE = ("addmm", "baddbmm", "bmm", "mm")
PLAIN_PRODUCTS = ("addmm", "bmm", "mm")
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
# CPU autocast runs these in fp32 for want of 16-bit kernels. CUDA has them, and casts nothing.
FOURIER_TRANSFORMS = """
    fft_fft fft_fft2 fft_fftn fft_hfft fft_hfft2 fft_hfftn fft_ifft fft_ifft2 fft_ifftn fft_ihfft
    fft_ihfft2 fft_ihfftn fft_irfft fft_irfft2 fft_irfftn fft_rfft fft_rfft2 fft_rfftn
    stft stft.center
"""


def install(library: torch.library.Library, undo: ExitStack) -> None:
    slow_types = frozenset(dtype for dtype in SIXTEEN_BITS if not has_instructions_for(dtype))
    always = (ALWAYS_WIDENED, LONG_SUMS, *WIDE_INSIDE, ATTENTION, f"{ATTENTION}_backward")
    widened = dict.fromkeys(" ".join(always).split(), frozenset(SIXTEEN_BITS))
    if slow_types:
        widened |= dict.fromkeys(NATIVE_WITH_HARDWARE.split(), slow_types)
    rules = {
        name: _widening_product(dtypes) if name in PLAIN_PRODUCTS else _widening(name, dtypes)
        for name, dtypes in widened.items()
    }
    wrap_cpu_kernels(undo, rules | {FOURIER_TRANSFORMS: _fourier_transform})
    for name in WITH_OUT_DTYPE:
        kernel = partial(unseen_by_function_modes, _product_with_out_dtype, aten_operator(name))
        for overload in ("dtype", "dtype_out"):
            if not has_kernel_for(f"aten::{name}.{overload}", "CPU"):
                library.impl(f"{name}.{overload}", kernel, "CPU")


def has_instructions_for(dtype: torch.dtype) -> bool:
    """Whether this processor multiplies matrices in `dtype` faster than in fp32.

    This reads the processor's features. Timing both ways could choose differently from one run
    to the next, and the two ways add in a different order.
    """
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    features = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    # oneDNN's own answer respects ONEDNN_MAX_CPU_ISA, but is also yes where it only simulates.
    feature = "avx512_bf16" if dtype == torch.bfloat16 else "amx_fp16"
    return bool(features.get(feature)) and onednn_supports(dtype)


def _widening(name: str, dtypes: frozenset[torch.dtype]) -> Kernel:
    writes_to_first_argument = name.endswith("_")
    # Attention hands its log-sum-exp from the forward to the backward pass in fp32, as on CUDA.
    typed_inputs = 5 if name == f"{ATTENTION}_backward" else None

    def kernel(native: Kernel, *args: Any, **kwargs: Any) -> Any:
        types = {t.dtype for t in tensors_in(args[:typed_inputs]) if t.is_floating_point()}
        if "out" in kwargs:
            types.add(kwargs["out"].dtype)
        if kwargs.get("dtype"):
            types.add(kwargs["dtype"])
        # Mixed types go to the native kernel too, for the error that they would get on a GPU.
        if len(types) != 1 or not types <= dtypes:
            return native(*args, **kwargs)
        (dtype,) = types

        def widen(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.float() if tensor.dtype == dtype else tensor

        wide_kwargs = {key: map_tensors(widen, value) for key, value in kwargs.items()}
        if "dtype" in kwargs:
            wide_kwargs["dtype"] = torch.float32
        # In fp32, torch would try oneDNN for such an LSTM, and warn that it cannot use it.
        quiet = without_onednn() if _is_projected_lstm(name, args) else nullcontext()
        with without_cpu_autocast(), quiet:
            result = native(*map_tensors(widen, args), **wide_kwargs)

        if writes_to_first_argument:
            return args[0].copy_(result)
        if "out" in kwargs:
            return kwargs["out"].resize_(result.shape).copy_(result)
        if name == ATTENTION:
            return result[0].to(dtype), result[1]
        return map_tensors(lambda tensor: tensor.to(dtype), result)

    return kernel


def _is_projected_lstm(name: str, args: tuple[Any, ...]) -> bool:
    if not name.startswith("lstm."):
        return False
    hidden, cell = args[1 if name == "lstm.input" else 2]
    return hidden.shape[-1] != cell.shape[-1]


@contextmanager
def without_onednn() -> Iterator[None]:
    was_enabled = bool(torch.backends.mkldnn.enabled)
    set_onednn_enabled(False)
    try:
        yield
    finally:
        set_onednn_enabled(was_enabled)


def _widening_product(dtypes: frozenset[torch.dtype]) -> Kernel:
    """A short cut for the products that a model calls most, whose arguments are all tensors.

    In a small network, searching nested arguments takes a noticeable part of a step.
    """
    widen = torch.Tensor.float

    def kernel(native: Kernel, *args: Any, **kwargs: Any) -> Any:
        dtype = args[0].dtype
        if dtype in dtypes and args[1].dtype is dtype and args[-1].dtype is dtype:
            return _ROUNDINGS[dtype](native(*map(widen, args), **kwargs))
        return native(*args, **kwargs)

    return kernel


def _product_with_out_dtype(
    product: Kernel, *args: Any, out: torch.Tensor | None = None, **kwargs: Any
) -> torch.Tensor:
    *tensors, out_dtype = args
    given = tensors[-1].dtype
    if tensors[-2].dtype != given:
        raise RuntimeError("input dtypes must be the same")
    if out_dtype != given and not (out_dtype == torch.float32 and given in SIXTEEN_BITS):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    with without_cpu_autocast():
        result = product(*(tensor.to(out_dtype) for tensor in tensors), **kwargs)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _fourier_transform(native: Kernel, signal: torch.Tensor, *args: Any) -> torch.Tensor:
    def widen(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(torch.promote_types(tensor.dtype, torch.float32))

    if signal.dtype not in (*SIXTEEN_BITS, torch.complex32):
        return native(signal, *args)
    result = native(widen(signal), *map_tensors(widen, args))
    if signal.dtype == torch.bfloat16 or any(t.dtype == torch.float32 for t in tensors_in(args)):
        return result  # CUDA answers in fp32 for a bf16 signal, and for an fp32 window.
    return result.to(torch.complex32 if result.is_complex() else torch.float16)
