"""What training needs from the other ranks. In a single process each of these does nothing."""

import atexit
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ampcourse.training.settings import Distribution

T = TypeVar("T")


def is_joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def was_launched() -> bool:
    """Whether this process is a rank already, or torchrun has started it to be one."""
    return is_joined() or {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def rank() -> int:
    return dist.get_rank() if is_joined() else 0


def world_size() -> int:
    return dist.get_world_size() if is_joined() else 1


def join(**rendezvous: Any) -> None:
    """Use NCCL where each local rank has a GPU of its own, and gloo otherwise."""
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if torch.cuda.device_count() >= local_ranks and dist.is_nccl_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
        dist.init_process_group("cpu:gloo,cuda:nccl", **rendezvous)
    else:
        dist.init_process_group("gloo", **rendezvous)


def join_if_launched() -> None:
    if was_launched() and not is_joined():
        join()
        # The group stays for a later call: joining twice through one store is not reliable.
        atexit.register(lambda: dist.destroy_process_group() if is_joined() else None)


def summed(values: list[float], device: torch.device) -> list[float]:
    if world_size() == 1:
        return values
    total = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(total)
    return total.tolist()


def gathered(value: T) -> list[T]:
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def on_first_rank(work: Callable[[], T]) -> T:
    """Rank 0 does the work, as other machines may not see its disk. All get its result or error."""
    if world_size() == 1:
        return work()
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome[0] = work()
        except OSError as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome, src=0)
    if outcome[1]:
        raise outcome[1]
    return outcome[0]


def share_buffers(model: nn.Module) -> None:
    """Give all ranks the buffers of rank 0, which are those that get saved.

    Each rank's BatchNorm has seen other data.
    """
    if world_size() > 1:
        for buffer in model.buffers():
            dist.broadcast(buffer, src=0)


def in_parallel(model: nn.Module, options: Distribution) -> nn.Module:
    if world_size() == 1:
        return model
    parallel = DistributedDataParallel(model, find_unused_parameters=options.find_unused_parameters)
    if options.gradient_compression:
        parallel.register_comm_hook(options.gradient_compression, _average_in_16_bits)
    return parallel


def _average_in_16_bits(
    dtype: torch.dtype, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Average a bucket of gradients in 16 bits. Torch's own bf16 hook refuses without NCCL."""
    gradients = bucket.buffer()
    # Dividing first keeps the sum from overflowing where the mean would fit.
    sent = (gradients / dist.get_world_size()).to(dtype)
    return dist.all_reduce(sent, async_op=True).get_future().then(lambda _: gradients.copy_(sent))
