"""Make a step on the CPU keep the tensors that it would keep on a given GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from ampcourse._patching import around
from ampcourse.emulation.gpus import Gpu
from ampcourse.emulation.stand_in.attention import Call, has_fused_kernel
from ampcourse.emulation.switch import emulate_gpu


@contextmanager
def like_cuda(gpu: Gpu) -> Iterator[None]:
    with (
        emulate_gpu(),
        around(F, "dropout", _dropout),
        around(F, "scaled_dot_product_attention", partial(_attention, gpu)),
    ):
        yield


def _dropout(_: Any, input: Any, p: float = 0.5, training: bool = True, inplace: Any = 0) -> Any:
    """The CPU keeps a mask of floats, and CUDA one of bytes."""
    return torch.native_dropout(input, p, True)[0] if training and p else input


def _attention(
    gpu: Gpu, attend: Callable[..., Any], *args: Any, scale: float | None = None, **kwargs: Any
) -> Any:
    """A fused kernel keeps no scores. Where the card has none for this call, all are kept."""
    call = Call(*args, **kwargs)
    if torch.is_autocast_enabled("cpu"):  # The kernel is chosen by the types after its casts.
        dtype = torch.get_autocast_dtype("cpu")
        query, key, value = (tensor.to(dtype) for tensor in call[:3])
        call = call._replace(query=query, key=key, value=value)
    if is_fused := has_fused_kernel(call, gpu):
        call = call._replace(dropout_p=0.0)  # With dropout, the CPU has no fused kernel.
    with nullcontext() if is_fused else sdpa_kernel(SDPBackend.MATH):
        return attend(**call._asdict(), scale=scale)
