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
    if dtype not in SIXTEEN_BITS or terms.numel() < 2:
        return native(terms, dim, **kwargs)
    running = terms.to(dtype, copy=True, memory_format=torch.contiguous_format)
    result = native(terms, dim, **kwargs)  # It checks the arguments.
    if dim % terms.dim() == terms.dim() - 1 or terms.numel() == terms.size(dim):
        running = _in_blocks(step, running.view(-1, terms.size(dim))).reshape(terms.shape)
    else:
        for before, part in pairwise(running.unbind(dim)):
            step(before, part, out=part)
    return result.copy_(running)


def _levels_of_a_block(count: int, length: int) -> int:
    """The height of the tree that scans one block, in `count` rows of this length."""
    levels_of_a_row = (length - 1).bit_length()
    if count == 1:  # NVIDIA's library CUB scans it, in an order that depends on the card.
        return levels_of_a_row
    # CUDA shapes its 512 threads like the tensor, and each thread takes two elements. It reckons
    # without a sign, so very many short rows get the widest blocks.
    threads_along = (9 + levels_of_a_row - (count - 1).bit_length()) % 2**32 // 2  # A power of two
    return min(1 + min(max(threads_along, 4), 9), levels_of_a_row)


def _in_blocks(step: Step, rows: Tensor) -> Tensor:
    """Scan each row as CUDA does: a tree within each block, and a carry from one to the next."""
    count, length = rows.shape
    levels = _levels_of_a_block(count, length)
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
