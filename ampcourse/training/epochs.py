"""One pass over one loader."""

import logging
from collections.abc import Iterable
from contextlib import nullcontext
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from ampcourse._containers import map_tensors, tensors_in
from ampcourse.guard.guard import Guard
from ampcourse.precision.errors import NonFiniteError
from ampcourse.precision.optimizer import MixedOptimizer
from ampcourse.training import ranks
from ampcourse.training.handlers import Outcome, Parts, WithCriterion
from ampcourse.training.settings import Settings
from ampcourse.training.sharding import count_own_batches, own_batches
from ampcourse.training.tally import Tally


class _Batch(NamedTuple):
    parts: Parts
    examples: int  # 0 for a batch that only fills a rank's share


class EpochRunner:
    """Runs the model over one loader. `scheduler` is one that steps with each update, or None."""

    def __init__(
        self,
        model: nn.Module,
        handler: WithCriterion,
        optimizer: MixedOptimizer | None,
        scheduler: Any,
        settings: Settings,
        device: torch.device,
    ) -> None:
        self._model, self._handler, self._optimizer = model, handler, optimizer
        self._scheduler, self._settings, self._device = scheduler, settings, device
        self._parallel, self._loader_name = model, ""
        self._guard = Guard(model) if settings.guard else None
        self.skipped_batches = 0

    def run(self, name: str, loader: Iterable[Any], epoch: int) -> dict[str, float]:
        """Train if the loader's name says so, and return its metrics over all ranks."""
        optimizer = self._optimizer if name.startswith("train") else None
        self._parallel, self._loader_name = self._model, name
        if optimizer:
            # DDP regroups its buckets after its first step, which changes the order of its sums.
            # With a new one for each pass, a resumed run adds in the same order as an unbroken one.
            self._parallel = ranks.in_parallel(self._model, self._settings.distribution)
        self._parallel.train(optimizer is not None)
        self._tally = Tally(self._settings.metrics, self._handler.criterion, self._device)
        batches = (self._prepared(*dealt) for dealt in own_batches(loader, epoch))
        bar = tqdm(
            desc=f"{epoch}/{self._settings.num_epochs} {name}",
            total=count_own_batches(loader),
            disable=not self._settings.verbose or ranks.rank() > 0,
        )
        with bar, torch.set_grad_enabled(optimizer is not None):
            while group := list(
                islice(batches, self._settings.accumulation_steps if optimizer else 1)
            ):
                self._take_or_skip(name, group, optimizer)
                if not bar.disable:
                    bar.set_postfix(self._status(), refresh=False)
                    bar.update(len(group))
        if optimizer:
            ranks.share_buffers(self._model)

        if not (metrics := self._tally.over_all_ranks()):
            raise ValueError(
                f'The loader "{name}" gave no usable batch in epoch {epoch}. Is it empty, or a '
                "generator that can be read only once? Has the guard skipped every batch?"
            )
        return metrics

    def _take_or_skip(
        self, name: str, group: list[_Batch], optimizer: MixedOptimizer | None
    ) -> None:
        """Take a step, or skip it if the guard cannot cure its batch.

        The guard raises on all ranks or on none, so they skip together.
        """
        try:
            self._take(group, optimizer)
        except NonFiniteError as error:
            if not self._guard or error.reason == "state":
                raise
            self.skipped_batches += len(group)
            if ranks.rank() == 0:
                logging.getLogger("ampcourse").warning('Skipping a step of "%s". %s', name, error)

    def _take(self, group: list[_Batch], optimizer: MixedOptimizer | None) -> None:
        if optimizer is None:
            for batch in group:
                self._forward(self._model, batch)
            return
        (total,) = ranks.summed([sum(batch.examples for batch in group)], self._device)
        optimizer.zero_grad()
        for batch in group:
            parallel = self._parallel
            waits = batch is not group[-1] and isinstance(parallel, DistributedDataParallel)
            with parallel.no_sync() if waits else nullcontext():  # type: ignore[operator]
                loss = self._forward(parallel, batch)
                # Each example weighs the same in the step. DDP divides by the number of ranks.
                share = batch.examples * ranks.world_size() / total
                optimizer.backward(loss if share == 1 else loss * share)
        if self._settings.max_grad_norm:
            optimizer.clip_grad_norm(self._model, self._settings.max_grad_norm)
        optimizer.step()
        if self._scheduler is not None and not optimizer.step_was_skipped:
            self._scheduler.step()

    def _prepared(self, batch: Any, counts: bool) -> _Batch:
        parts = map_tensors(
            lambda t: t.to(self._device, non_blocking=True), self._handler.parts(batch)
        )
        # The target first, since an input may have time as its first dimension.
        sizes = (len(tensor) for tensor in tensors_in((parts.target, parts)) if tensor.dim())
        return _Batch(parts, examples=next(sizes, 1) if counts else 0)

    def _forward(self, model: nn.Module, batch: _Batch) -> torch.Tensor:
        outcomes: list[Outcome] = []
        dtype = self._settings.policy.autocast

        def compute_loss() -> torch.Tensor:
            with torch.autocast(self._device.type, dtype) if dtype else nullcontext():
                outcomes[:] = [self._handler(model, batch.parts, self._loader_name)]
            loss = outcomes[0].loss
            if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
                raise ValueError('The criterion must return one number. Is its reduction "none"?')
            return loss  # The guard gets only the loss: an output may hold -inf on purpose.

        loss = self._guard(compute_loss) if self._guard else compute_loss()
        if batch.examples:
            self._tally.add(outcomes[0], batch.parts.target, batch.examples)
        return loss

    def _status(self) -> dict[str, str]:
        status = {"loss": f"{self._tally.loss_so_far():.4f}"}
        if self._optimizer and self._optimizer.scaler.is_enabled():
            status["scale"] = f"{self._optimizer.scaler.get_scale():g}"
        return status
