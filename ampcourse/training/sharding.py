"""Deal a loader's batches out to the ranks: every example once, and every rank equally often."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from ampcourse.training import ranks

# A rank whose share has run out repeats a batch, marked False, which must count for nothing.
# It cannot sit the step out, because DDP waits for every rank.
Dealt = tuple[Any, bool]


def own_batches(loader: Iterable[Any], epoch: int) -> Iterator[Dealt]:
    sampler = getattr(loader, "sampler", None)
    if isinstance(sampler, DistributedSampler):
        sampler.set_epoch(epoch)
        return ((batch, True) for batch in loader)
    if ranks.world_size() == 1:
        return ((batch, True) for batch in loader)
    indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    if isinstance(loader, DataLoader) and indexed and loader.batch_sampler is not None:
        return _load_own_share(loader)
    return _deal(loader)


def count_own_batches(loader: Any) -> int | None:
    try:
        count = len(loader)
    except TypeError:
        return None
    is_shard = isinstance(getattr(loader, "sampler", None), DistributedSampler)
    return count if is_shard else -(-count // ranks.world_size())


def _deal(batches: Iterable[Any]) -> Iterator[Dealt]:
    remaining, rank = iter(batches), ranks.rank()
    while one_round := list(islice(remaining, ranks.world_size())):
        yield (one_round[rank], True) if rank < len(one_round) else (one_round[0], False)


class _OwnIndices:
    """A batch sampler. The ranks' random states differ, so they all take rank 0's shuffle."""

    def __init__(self, everyone: Any) -> None:
        self._everyone = everyone
        self.counts: list[bool] = []

    def __iter__(self) -> Iterator[list[int]]:
        order = ranks.on_first_rank(lambda: list(self._everyone))
        for indices, counts in _deal(order):
            self.counts.append(counts)
            yield indices


def _load_own_share(loader: DataLoader[Any]) -> Iterator[Dealt]:
    indices = _OwnIndices(loader.batch_sampler)
    kept = "num_workers collate_fn pin_memory timeout worker_init_fn multiprocessing_context"
    names = [*kept.split(), "generator", "prefetch_factor"]
    share = DataLoader(
        loader.dataset, batch_sampler=indices, **{name: getattr(loader, name) for name in names}
    )
    for position, batch in enumerate(share):
        yield batch, indices.counts[position]
