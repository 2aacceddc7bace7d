"""TF32: from the A100 on, tensor cores may read 10 of the 23 mantissa bits of an fp32 operand.

A switch allows that, and NVIDIA's libraries then choose a kernel for each size. Here it happens
whenever it is allowed. Sources are files of PyTorch's aten/src/ATen.
"""

import os
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ampcourse._containers import map_tensors
from ampcourse.emulation.cuda_autocast import RECURRENT_LAYERS
from ampcourse.emulation.dispatch import Kernel, forms, wrap_cpu_kernels
from ampcourse.emulation.roundings import goes_to_cudnn
from ampcourse.emulation.stand_in.places import this_thread
from ampcourse.emulation.tensor_cores import without_onednn

_backends: Any = torch.backends
_LAST_PLACE = 1 << 13  # Of TF32's mantissa, among the bits of an fp32 number


def is_allowed(switch: Any, operand: Tensor) -> bool:
    """Whether this switch lets an operation read the operand as TF32.

    The older switches, `allow_tf32` and set_float32_matmul_precision, set this one too.
    """
    return (
        operand.dtype == torch.float32
        and (this_thread.running_on is not None or operand.is_cuda)
        and switch.fp32_precision == "tf32"
        and torch.cuda.get_device_capability() >= (8, 0)
        and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    )


def _rounded(x: Tensor) -> Tensor:
    """Round fp32 values to TF32, with ties away from zero. This is much faster than `round_to`."""
    if x.dtype != torch.float32 or x.layout != torch.strided:
        return x
    bits = (x.view(torch.int32) + _LAST_PLACE // 2).bitwise_and_(-_LAST_PLACE)
    return torch.where(x.isnan(), x, bits.view(torch.float32))


def _with_rounded(operands: Sequence[int], args: Sequence[Any]) -> list[Any]:
    return [_rounded(each) if place in operands else each for place, each in enumerate(args)]


def _product(operands: Sequence[int], native: Kernel, *args: Any, **kwargs: Any) -> Tensor:
    if not is_allowed(_backends.cuda.matmul, args[operands[0]]):
        return native(*args, **kwargs)
    # The precision "medium" means TF32 on CUDA, but lets the CPU's library go on to bf16.
    with without_onednn() if _backends.mkldnn.matmul.fp32_precision == "bf16" else nullcontext():
        return native(*_with_rounded(operands, args), **kwargs)


def _convolution(native: Kernel, *args: Any) -> Tensor:
    x, _, _, _, _, _, is_transposed, _, groups = args
    if is_allowed(_backends.cudnn.conv, x) and goes_to_cudnn(x, is_transposed, groups):
        return native(*_with_rounded((0, 1), args))
    return native(*args)


def _convolution_backward(native: Kernel, *args: Any) -> Any:
    gradient, x, _, _, _, _, _, is_transposed, _, groups, _ = args
    if not (is_allowed(_backends.cudnn.conv, x) and goes_to_cudnn(x, is_transposed, groups)):
        return native(*args)
    of_input, of_weight, of_bias = native(*_with_rounded((0, 1, 2), args))
    if of_bias is not None:  # A plain sum, which is not cuDNN's work
        of_bias = gradient.sum([0, *range(2, gradient.dim())])
    return of_input, of_weight, of_bias


def _recurrent_layer(native: Kernel, steps: Tensor, *args: Any) -> Any:
    """Run a recurrent layer with its inputs, first state and weights rounded to TF32.

    The later states are out of our reach.
    """

    def rounded_matrix(x: Tensor) -> Tensor:
        # This runs above autograd, and the gradient has to pass.
        return x + (_rounded(x.detach()) - x.detach()).nan_to_num(0) if x.dim() > 1 else x

    if _backends.cudnn.enabled and is_allowed(_backends.cudnn.rnn, steps):
        return native(*map_tensors(rounded_matrix, (steps, *args)))
    return native(steps, *args)


# Products of a matrix and a vector are left out, as in cuda/CUDABlas.cpp.
RULES: dict[str, Kernel] = {
    "mm mm.out bmm bmm.out": partial(_product, (0, 1)),  # cuda/CublasHandlePool.cpp
    forms("addmm"): partial(_product, (1, 2)),  # cuda/CUDABlas.cpp
    forms("baddbmm"): partial(_product, (1, 2)),  # cuda/CublasHandlePool.cpp
    forms("addbmm"): partial(_product, (1, 2)),  # native/LinearAlgebra.cpp
    "convolution": _convolution,  # cudnn/Descriptors.h
    "convolution_backward": _convolution_backward,  # cudnn/Descriptors.h
    RECURRENT_LAYERS: _recurrent_layer,  # native/cudnn/RNN.cpp
}


def install(undo: ExitStack) -> None:
    wrap_cpu_kernels(undo, RULES)
