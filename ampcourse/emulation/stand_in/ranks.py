"""Parallel training: gloo does the work of NCCL, and DataParallel's moves are plain copies."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist

from ampcourse._patching import around
from ampcourse._torch_internals import around_sharded_draws, new_group_point, sharded_example_point
from ampcourse.emulation.stand_in.answers import always, answer_for

# This keeps each group alive on purpose. Freeing one waits for its threads while holding Python's
# lock, and they need that lock to let go of our mode, so a rank could hang at its very end.
_backends_asked_for: dict[Any, str] = {}


def install(undo: ExitStack) -> None:
    undo.enter_context(around(*new_group_point(), _new_group))
    answer_for(undo, dist, {"is_nccl_available": always(True)})
    undo.enter_context(around(dist.ProcessGroup, "barrier", _barrier))
    undo.enter_context(around(dist, "get_backend", _get_backend))
    undo.enter_context(around(*sharded_example_point(), _example_on_the_cpu))
    undo.enter_context(around_sharded_draws(_seeded_for_the_shard))
    answer_for(undo, torch.nn.parallel.comm, {"scatter": _scatter, "gather": _gather})


def _new_group(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(make).bind(*args, **kwargs)
    backend = str(call.arguments["backend"])
    if "nccl" in backend or backend == dist.Backend.UNDEFINED:
        call.arguments |= {"backend": dist.Backend("gloo"), "backend_options": None}
    call.arguments["device_id"] = None
    group, store = make(*call.args, **call.kwargs)
    if isinstance(group, dist.ProcessGroup):
        _backends_asked_for[group] = backend
    return group, store


def _get_backend(get: Callable[[Any], str], group: Any = None) -> str:
    real = get(group)
    return _backends_asked_for.get(group or dist.group.WORLD, real)


def _barrier(barrier: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    if options := kwargs.get("opts"):
        options.device, options.device_ids = torch.device("cpu"), []
    return barrier(group, *args, **kwargs)


def _example_on_the_cpu(_: Any, layout: Any) -> torch.Tensor:
    """Even a fake tensor on "cuda" would make some operators start the driver."""
    whole = layout.tensor_meta
    return torch.empty_strided(whole.shape, whole.stride, dtype=whole.dtype, device="cpu")


@contextmanager
def _seeded_for_the_shard(layout: Any, generator: torch.Generator | None = None) -> Iterator[None]:
    """Give each shard of a tensor its own random numbers, and its replicas the same ones.

    A GPU jumps ahead in its stream of numbers for that, which the CPU's generator cannot do.
    """
    places = zip(layout.mesh.get_coordinate(), layout.placements, strict=True)
    shard = [place for place, placement in places if not placement.is_replicate()]
    seed = int(torch.randint(2**31, (), generator=generator, device="cpu"))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(hash((seed, *shard)))
        yield


def _scatter(
    tensor: torch.Tensor, devices: Any, chunk_sizes: Any = None, dim: int = 0, streams: Any = None
) -> tuple[torch.Tensor, ...]:
    chunks = tensor.split(chunk_sizes, dim) if chunk_sizes else tensor.chunk(len(devices), dim)
    return tuple(chunk.to(device) for chunk, device in zip(chunks, devices, strict=False))


def _gather(tensors: Any, dim: int = 0, destination: Any = None) -> torch.Tensor:
    place = {None: "cuda", -1: "cpu"}.get(destination, destination)
    return torch.cat(tensors, dim).to(place)
