"""Layers that CUDA rounds at another point than the CPU.

Sources are files of PyTorch's aten/src/ATen/native.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ampcourse._containers import cast_floats, tensors_in
from ampcourse.emulation.dispatch import Kernel
from ampcourse.numerics.formats import SIXTEEN_BITS


def goes_to_cudnn(x: Tensor, is_transposed: bool, groups: int) -> bool:
    """Whether a GPU would give this convolution to cuDNN.

    Torch has a kernel of its own for depthwise convolutions, unless the channels come last.
    """
    is_depthwise = not is_transposed and groups > 1 and groups == x.size(1)
    return bool(torch.backends.cudnn.enabled) and not (is_depthwise and x.stride(1) != 1)


def _suits_cudnn_if_depthwise(x: Tensor, weight: Tensor, stride: Any, dilation: Any) -> bool:
    """Whether this is a depthwise shape for which torch prefers cuDNN to its own kernel.

    Torch also does for some shapes with a stride of 2, which are left out here.
    """
    choice = getattr(torch.backends.cudnn, "depthwise_kernel", "auto")  # Older releases lack it.
    if choice == "native" or x.dtype != torch.float16 or x.size(1) < 32 or {*dilation} != {1}:
        return False
    is_a_row = x.dim() == 3 or x.size(2) == 1
    if choice == "cudnn":
        return is_a_row or len({*stride}) == 1
    is_small_square = weight.shape[2:] in ((1, 1), (3, 3), (5, 5)) and x.size(-1) >= 7
    return {*stride} == {1} and (is_a_row or is_small_square)


def _convolution(native: Kernel, x: Tensor, weight: Tensor, bias: Tensor | None, *args: Any) -> Any:
    """Convolve as a GPU does: cuDNN rounds its result, and torch adds the bias to that."""
    if bias is None or x.dtype not in SIXTEEN_BITS or bias.dtype != x.dtype:
        return native(x, weight, bias, *args)
    stride, _, dilation, is_transposed, _, groups, *_ = args
    channels = weight.size(1) * groups if is_transposed else weight.size(0)
    is_cudnns = goes_to_cudnn(x, is_transposed, groups) or (
        torch.backends.cudnn.enabled and _suits_cudnn_if_depthwise(x, weight, stride, dilation)
    )
    if bias.shape != (channels,) or not is_cudnns:
        return native(x, weight, bias, *args)
    return native(x, weight, None, *args).add_(bias.view(-1, *[1] * (x.dim() - 2)))


def _batch_norm(native: Kernel, x: Tensor, *args: Any) -> Any:
    """Run BatchNorm with the batch's statistics in fp32, even if all its tensors are 16-bit."""
    if x.dtype not in SIXTEEN_BITS or any(each.dtype != x.dtype for each in tensors_in(args)):
        return native(x, *args)
    wide = cast_floats(args, torch.float32)
    result, mean, inverse_std = native(x.float(), *wide)
    is_training = args[4]
    for running, updated in zip(args[2:4], wide[2:4], strict=True):
        if is_training and running is not None:
            running.copy_(updated)
    return result.to(x.dtype), mean, inverse_std


def _batch_norm_backward(native: Kernel, gradient: Tensor, x: Tensor, *args: Any) -> Any:
    if x.dtype not in SIXTEEN_BITS or any(each.dtype != x.dtype for each in tensors_in(args[:3])):
        return native(gradient, x, *args)
    return cast_floats(native(*cast_floats((gradient, x, *args), torch.float32)), x.dtype)


def _rrelu(in_place: bool, native: Kernel, x: Tensor, slopes: Tensor, *args: Any) -> Tensor:
    """Run RReLU in fp16, which the CPU lacks. It draws its slopes into its second argument."""
    if x.dtype != torch.float16:
        return native(x, slopes, *args)
    wide_slopes = slopes.float()
    result = native(x.float(), wide_slopes, *args)
    slopes.copy_(wide_slopes)
    return x.copy_(result) if in_place else result.half()


RULES: dict[str, Kernel] = {
    "convolution _convolution": _convolution,  # Convolution.cpp
    "native_batch_norm": _batch_norm,  # cuda/Normalization.cu
    "native_batch_norm_backward": _batch_norm_backward,  # cuda/Normalization.cuh
    "rrelu_with_noise": partial(_rrelu, False),  # cuda/RreluWithNoise.cu
    "rrelu_with_noise_": partial(_rrelu, True),  # cuda/RreluWithNoise.cu
}
