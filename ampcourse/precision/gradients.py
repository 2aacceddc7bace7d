"""Arithmetic on gradients that is safe in 16 bits, and does not wait for the device."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from ampcourse._torch_internals import local_shard, multiply_each
from ampcourse.numerics.formats import SIXTEEN_BITS


def has_peers() -> bool:
    """Whether there are other ranks, with which the gradients may be averaged."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in SIXTEEN_BITS else tensor


def gradients_of(weights: Iterable[torch.Tensor]) -> dict[torch.Tensor, torch.Tensor]:
    """The gradient of each weight that has one."""
    return {weight: gradient for weight in weights if (gradient := weight.grad) is not None}


def put_gradient(weight: torch.Tensor, gradient: torch.Tensor | None) -> None:
    """Set `weight.grad`, also to a gradient of another type than the weight's."""
    if gradient is not None and gradient.dtype != weight.dtype:
        weight.grad_dtype = None
    weight.grad = gradient


def narrow_gradients(weights: Iterable[torch.Tensor]) -> None:
    """Undo `put_gradient` before a backward pass, since DDP expects each weight's own type."""
    for weight in weights:
        if weight.grad_dtype is None:
            weight.grad = None if weight.grad is None else weight.grad.to(weight.dtype)
            weight.grad_dtype = weight.dtype


@torch.no_grad()
def multiply(gradients: Iterable[torch.Tensor], factor: torch.Tensor) -> None:
    in_one_call = []
    for gradient in map(local_shard, gradients):
        if gradient.dtype in SIXTEEN_BITS:  # mul_ would round the factor, and 65536 to inf.
            gradient.copy_(gradient.float().mul_(factor.to(gradient.device)))
        elif gradient.is_sparse or gradient.device != factor.device:
            gradient.mul_(factor.to(gradient.device))
        else:
            in_one_call.append(gradient)
    if in_one_call:
        multiply_each(in_one_call, factor)


@torch.no_grad()
def clip(
    tensors: Iterable[Any], max_norm: float, scale: torch.Tensor | None = None
) -> torch.Tensor:
    """Clip the tensors' gradients, which stay multiplied by `scale`. Returns their true norm."""
    holders = [tensor for tensor in tensors if tensor.grad is not None]
    for holder in holders:
        if holder.grad.is_sparse:
            holder.grad = holder.grad.coalesce()
    values = [h.grad.values() if h.grad.is_sparse else h.grad for h in holders]
    # The norm of finite fp16 gradients can overflow, and would then clip them all to zero.
    norm = torch.nn.utils.get_total_norm(
        torch.linalg.vector_norm(value, dtype=torch.float32)
        if value.dtype in SIXTEEN_BITS
        else value
        for value in values
    )
    if scale is not None:
        norm = norm / scale.to(norm.device)
    torch.nn.utils.clip_grads_with_norm_(holders, max_norm, norm)
    return norm
