"""A 0-dimensional tensor beside a 16-bit one keeps its digits only if it lies on the CPU.

On the device it is read in the other's type, so that 65536 is inf in fp16. The source is PyTorch's
aten/src/ATen/native/cuda/Loops.cuh. The CPU's own sums round it already.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ampcourse.emulation.dispatch import Kernel, wrap_cpu_kernels
from ampcourse.emulation.scalars import Operand, call_with_numbers
from ampcourse.emulation.stand_in.places import place_of
from ampcourse.numerics.formats import SIXTEEN_BITS


def _scaling(
    function: Kernel, in_place: bool, native: Kernel, left: Operand, right: Operand, **kwargs: Any
) -> Tensor:
    """Multiply or divide as CUDA does, which casts a single number on the device to 16 bits.

    The CPU's kernels keep a single number in fp32 if it comes second, wherever it lies.
    """
    if _is_single_beside_16_bits(right, left) and place_of(right):
        right = right.to(left.dtype)
    elif function is torch.mul and not in_place and _is_single_beside_16_bits(left, right):
        left, right = (left, right) if place_of(left) else (right, left)
    return call_with_numbers(function, in_place, native, left, right, **kwargs)


def _is_single_beside_16_bits(one: Operand, other: Operand) -> bool:
    return (
        getattr(other, "dtype", None) in SIXTEEN_BITS
        and isinstance(one, Tensor)
        and not one.dim()
        and torch.result_type(one, other) == other.dtype
    )


RULES: dict[str, Kernel] = {
    "mul.Tensor": partial(_scaling, torch.mul, False),  # BinaryMulKernel.cu
    "mul_.Tensor": partial(_scaling, torch.mul, True),  # BinaryMulKernel.cu
    "div.Tensor": partial(_scaling, torch.div, False),  # BinaryDivTrueKernel.cu
    "div_.Tensor": partial(_scaling, torch.div, True),  # BinaryDivTrueKernel.cu
}


def install(undo: ExitStack) -> None:
    wrap_cpu_kernels(undo, RULES)
