"""Python numbers, which CUDA keeps in fp32 where the CPU rounds them to the tensor's 16 bits.

Sources are files of PyTorch's aten/src/ATen/native.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ampcourse.emulation.dispatch import Kernel, forms
from ampcourse.numerics.formats import SIXTEEN_BITS

Operand = Any  # A tensor or a number

_LARGEST_FP16 = torch.finfo(torch.float16).max


def call_with_numbers(
    function: Kernel, in_place: bool, native: Kernel, left: Operand, right: Operand, **kwargs: Any
) -> Tensor:
    """Call a binary operator whose operands may be Python numbers.

    A native kernel takes only tensors from Python. The form with `out` takes numbers too.
    """
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        return native(left, right, **kwargs)
    if in_place:
        return function(left, right, **kwargs, out=left)
    dtype = torch.result_type(left, right)
    if function is torch.div:
        dtype = torch.result_type(torch.empty(0, dtype=dtype), 1.0)  # Integers give floats.
    return function(left, right, **kwargs, out=torch.empty(0, dtype=dtype, device="cpu"))


def _sum(
    function: Kernel, in_place: bool, native: Kernel, left: Operand, right: Operand, **kwargs: Any
) -> Tensor:
    if not kwargs and isinstance(left, Tensor) and isinstance(right, Tensor):
        return native(left, right)
    dtype = torch.result_type(left, right)
    if dtype not in SIXTEEN_BITS or (in_place and not left.is_floating_point()):
        return call_with_numbers(function, in_place, native, left, right, **kwargs)
    wide = [each.to(dtype).float() if isinstance(each, Tensor) else each for each in (left, right)]
    if in_place:
        return left.copy_(call_with_numbers(function, True, native, *wide, **kwargs))
    result = torch.empty(0, dtype=torch.float32, device="cpu")
    return function(*wide, **kwargs, out=result).to(dtype)


def _clamp(native: Kernel, x: Tensor, *limits: Any, **kwargs: Any) -> Tensor:
    """Clamp as CUDA does.

    The CPU refuses a limit that fp16 cannot hold. Rounding it first gives CUDA's result.
    """
    if x.dtype == torch.float16:
        limits = tuple(map(_rounded_if_large, limits))
    return native(x, *limits, **kwargs)


def _rounded_if_large(limit: Any) -> Any:
    if isinstance(limit, int | float) and _LARGEST_FP16 < abs(limit) < math.inf:
        return torch.tensor(float(limit), device="cpu").half().item()
    return limit


RULES: dict[str, Kernel] = {
    "add.Tensor": partial(_sum, torch.add, False),  # ufunc/add.h
    "add_.Tensor": partial(_sum, torch.add, True),  # ufunc/add.h
    "sub.Tensor": partial(_sum, torch.sub, False),  # BinaryOps.cpp, which calls add's kernel
    "sub_.Tensor": partial(_sum, torch.sub, True),  # BinaryOps.cpp
    forms("clamp"): _clamp,  # cuda/TensorCompare.cu
    forms("clamp_min"): _clamp,  # cuda/TensorCompare.cu
    forms("clamp_max"): _clamp,  # cuda/TensorCompare.cu
}
