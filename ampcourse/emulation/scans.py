"""Running sums and products, which CUDA keeps in 16 bits and the CPU in fp32.

The order of the steps is that of PyTorch's aten/src/ATen/native/cuda/ScanUtils.cuh.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ampcourse.emulation.dispatch import Kernel, forms
from ampcourse.numerics.formats import SIXTEEN_BITS

Step = Callable[..., Tensor]


def _scan(step: Step, native: Kernel, terms: Tensor, dim: int, **kwargs: Any) -> Tensor:
    dtype = kwargs.get("dtype") or kwargs.get("out", terms).dtype
    # A single row goes to NVIDIA's library CUB, whose order depends on the card.
    if dtype not in SIXTEEN_BITS or terms.numel() < 2 or terms.numel() == terms.size(dim):
        return native(terms, dim, **kwargs)
    running = terms.to(dtype, copy=True, memory_format=torch.contiguous_format)
    result = native(terms, dim, **kwargs)  # It checks the arguments.
    if dim % terms.dim() == terms.dim() - 1:
        running = _in_blocks(step, running.flatten(0, -2)).reshape(terms.shape)
    else:
        for before, part in pairwise(running.unbind(dim)):
            step(before, part, out=part)
    return result.copy_(running)


def _in_blocks(step: Step, rows: Tensor) -> Tensor:
    """Scan each row as CUDA does: a tree within each block, and a carry from one to the next."""
    count, length = rows.shape
    # CUDA shapes its 512 threads like the tensor, and each thread takes two elements.
    levels_of_a_row = (length - 1).bit_length()
    threads_along = (9 + levels_of_a_row - (count - 1).bit_length()) // 2  # As a power of two
    levels = min(1 + min(max(threads_along, 4), 9), levels_of_a_row)
    blocks = pad(rows, (0, -length % 2**levels)).split(2**levels, dim=1)
    for number, block in enumerate(blocks):
        if number:
            block[:, 0] = step(block[:, 0], blocks[number - 1][:, -1])
        for level in range(levels):
            left, right = block.unflatten(1, (-1, 2, 2**level)).unbind(2)
            right.copy_(step(right, left[..., -1:]))
    return torch.cat(blocks, dim=1)[:, :length]


RULES: dict[str, Kernel] = {
    forms("cumsum"): partial(_scan, torch.add),  # CumsumKernel.cu
    forms("cumprod"): partial(_scan, torch.mul),  # CumprodKernel.cu
    "_logcumsumexp _logcumsumexp.out": partial(_scan, torch.logaddexp),  # LogcumsumexpKernel.cu
}
