"""One stage of training: its epochs, its best result and its checkpoints."""

import copy
import math
import warnings
from collections.abc import Iterable, Mapping
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ampcourse._containers import tensors_in
from ampcourse._names import did_you_mean
from ampcourse.emulation.switch import emulate_gpu
from ampcourse.precision.errors import NonFiniteError
from ampcourse.precision.optimizer import MixedOptimizer
from ampcourse.precision.plan_files import plan_as_text, plan_from_text
from ampcourse.precision.plans import apply_plan, precision_plan
from ampcourse.training import checkpoints, logbook, ranks
from ampcourse.training.checkpoints import CheckpointError
from ampcourse.training.epochs import EpochRunner
from ampcourse.training.handlers import WithCriterion
from ampcourse.training.resuming import compare_optimizers, compare_schedules, optimizer_settings
from ampcourse.training.settings import Settings


@dataclass
class Progress:
    """What one stage hands on to the next."""

    history: list[logbook.Row] = field(default_factory=list)
    best_valid_metrics: dict[str, float] = field(default_factory=dict)
    best_weights: dict[str, Any] | None = None
    # True until the first checkpoint, unless the run goes on from its logdir's latest one.
    may_replace_another_run: bool = True


@dataclass
class Stage:
    model: nn.Module
    handler: WithCriterion
    optimizer: MixedOptimizer | None
    scheduler: Any
    loaders: Mapping[str, Iterable[Any]]
    settings: Settings
    device: torch.device
    progress: Progress
    epoch: int = 0
    valid_metrics: dict[str, float] = field(default_factory=dict)
    optimizer_settings: dict[str, Any] | None = None

    def run(self, resume: Path | None) -> None:
        with checkpoints.own_logdir(self.settings.logdir):
            self._run(resume)

    def _run(self, resume: Path | None) -> None:
        settings, progress = self.settings, self.progress
        steps_each_update = settings.scheduler_step == "update"
        if steps_each_update and isinstance(self.scheduler, ReduceLROnPlateau):
            raise ValueError("ReduceLROnPlateau needs a validation, so it can step only by epoch.")
        self.optimizer_settings = optimizer_settings(self.optimizer) if self.optimizer else None
        checkpoints.seed_everything(settings.initial_seed + ranks.rank())
        if resume:
            self._resume(resume)
        logdir = settings.logdir if ranks.rank() == 0 else None
        if logdir:
            (logdir / "checkpoints").mkdir(parents=True, exist_ok=True)
            for leftover in (*logdir.glob(".*.partial"), *logdir.glob("checkpoints/.*.partial")):
                leftover.unlink()
            if progress.history and not progress.may_replace_another_run:
                logbook.write_logs(logdir, progress.history)

        emulated = self.device.type == "cpu" and self._is_16_bit()
        if emulated:
            say("Training on the CPU inside emulate_gpu: a GPU's 16-bit arithmetic, not its speed.")
        # An attention mask may hold -inf on purpose.
        intended = self._nonfinite_tensors() - {name for name, _ in self.model.named_parameters()}
        with (
            emulate_gpu() if emulated else nullcontext(),
            closing(logbook.TensorBoard(logdir, progress.history)) as tensorboard,
            warnings.catch_warnings(),
        ):
            # We step in the right order. Torch doubts it for a scheduler that has been pickled.
            warnings.filterwarnings(
                "ignore", r"Seems like `optimizer.step\(\)` has been overridden"
            )
            scheduler = self.scheduler if steps_each_update else None
            epochs = EpochRunner(
                self.model, self.handler, self.optimizer, scheduler, settings, self.device
            )
            if self.scheduler is not None and not steps_each_update and not self.epoch:
                self._warn_of_a_schedule_in_updates()
            while self.epoch < settings.num_epochs:
                row = self._run_epoch(epochs)
                say(logbook.epoch_line(row, settings.num_epochs))
                self._require_finite(intended)
                self._finish_epoch(row, logdir)
                tensorboard.add(len(progress.history), row)
        if settings.load_best_on_end and progress.best_weights:
            self.model.load_state_dict(progress.best_weights)

    def _warn_of_a_schedule_in_updates(self) -> None:
        rates = [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []
        length = getattr(self.scheduler, "total_steps", 0)
        if rates and not any(rates):
            problem = "the whole first epoch runs at a learning rate of 0"
        elif length > 2 * self.settings.num_epochs:
            problem = f"it takes only {self.settings.num_epochs} of its {length} steps"
        else:
            return
        if ranks.rank() == 0:
            warnings.warn(
                f"The scheduler steps once an epoch, so {problem}. If its schedule counts "
                'updates, set scheduler_step="update".',
                stacklevel=1,
            )

    def _is_16_bit(self) -> bool:
        scales = bool(self.optimizer and self.optimizer.scaler.is_enabled())
        return self.settings.policy.is_16_bit or (scales and self.settings.policy.weights is None)

    def _run_epoch(self, epochs: EpochRunner) -> logbook.Row:
        self.epoch += 1
        settings, epochs.skipped_batches = self.settings, 0
        skipped_before = self.optimizer.skipped_steps if self.optimizer else 0
        row: logbook.Row = {"stage": settings.stage, "epoch": self.epoch}
        for name, loader in self.loaders.items():
            metrics = epochs.run(name, loader, self.epoch)
            row |= {f"{name}_{metric}": value for metric, value in metrics.items()}
            if name == settings.valid_loader:
                self.valid_metrics = metrics
        if settings.main_metric not in self.valid_metrics:
            known = list(self.valid_metrics)
            why = "this model is not a classifier" if settings.main_metric == "accuracy" else ""
            raise ValueError(
                f'main_metric is "{settings.main_metric}", but {why or "no batch gave it"}.'
                f"{did_you_mean(settings.main_metric, known)} Use one of: {', '.join(known)}."
            )
        if self.optimizer:
            row["lr"] = float(self.optimizer.param_groups[0]["lr"])
            if self.optimizer.scaler.is_enabled():
                row["loss_scale"] = self.optimizer.scaler.get_scale()
                row["skipped_steps"] = self.optimizer.skipped_steps - skipped_before
        if settings.guard:
            row["skipped_batches"] = epochs.skipped_batches
        return row

    def _finish_epoch(self, row: logbook.Row, logdir: Path | None) -> None:
        settings, progress = self.settings, self.progress
        score = self.valid_metrics[settings.main_metric]
        if self.scheduler is not None and settings.scheduler_step == "epoch":
            self.scheduler.step(*[score] if isinstance(self.scheduler, ReduceLROnPlateau) else [])
        sign = 1 if settings.less_is_better else -1
        best = progress.best_valid_metrics.get(settings.main_metric, sign * math.inf)
        is_best = math.isfinite(score) and sign * score < sign * best
        if is_best:
            progress.best_valid_metrics = self.valid_metrics
            progress.best_weights = None
            if settings.load_best_on_end:
                progress.best_weights = copy.deepcopy(self.model.state_dict())
        progress.history.append(row)

        if settings.logdir:
            state = self.state()  # Every rank takes part in gathering it.
            if progress.best_weights:
                # best.pth will not do: a run may die just after a later epoch has replaced it.
                weights = state["model_state_dict"] if is_best else progress.best_weights
                state["best_model_state_dict"] = weights
            if logdir:
                if progress.may_replace_another_run and (
                    kept := checkpoints.keep_earlier_run(logdir)
                ):
                    say(f"The earlier run's checkpoints are kept in {kept}.")
                checkpoints.write_checkpoints(logdir / "checkpoints", state, is_best)
                logbook.write_logs(logdir, progress.history)
            progress.may_replace_another_run = False

    def _nonfinite_tensors(self) -> set[str]:
        named = dict(self.model.state_dict())
        if self.optimizer:
            named["the optimizer's state"] = list(self.optimizer.state.values())
        return {
            name
            for name, value in named.items()
            if not all(
                (t.coalesce().values() if t.is_sparse else t).isfinite().all()
                for t in tensors_in(value)
            )
        }

    def _require_finite(self, intended: set[str]) -> None:
        if broken := sorted(self._nonfinite_tensors() - intended):
            raise NonFiniteError(
                f"After epoch {self.epoch} there is inf or NaN in {broken[0]}"
                + (f" and in {len(broken) - 1} more" if len(broken) > 1 else "")
                + ". This epoch is not saved, so any earlier checkpoints are intact. Check the "
                "inputs and the learning rate. If a layer overflows, try guard=True."
            )

    def state(self) -> dict[str, Any]:
        return {
            "stage": self.settings.stage,
            "epoch": self.epoch,
            "valid_metrics": self.valid_metrics,
            "model_state_dict": self.model.state_dict(),
            "precision_plan": plan_as_text(precision_plan(self.model)),
            "optimizer_state_dict": self.optimizer and self.optimizer.state_dict(),
            "optimizer_settings": self.optimizer_settings,
            "scheduler_state_dict": self.scheduler and self.scheduler.state_dict(),
            "scheduler_step": self.settings.scheduler_step,
            "best_valid_metrics": self.progress.best_valid_metrics,
            "history": self.progress.history,
            "random_states": ranks.gathered(
                checkpoints.random_state(self.loaders.values(), self.device)
            ),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Load a checkpoint. What can fail comes first, so the model is never half loaded."""
        own, saved = self.model.state_dict(), state["model_state_dict"]
        for name in sorted(own.keys() | saved.keys()):
            ours, theirs = (getattr(d.get(name), "shape", name in d) for d in (own, saved))
            if ours != theirs:
                raise ValueError(
                    f"its {name} is {theirs or 'missing'}, the model's is {ours or 'missing'}"
                )
        if self.optimizer and state["optimizer_state_dict"]:
            self.optimizer.load_state_dict(state["optimizer_state_dict"])
        if self.scheduler is not None and state["scheduler_state_dict"]:
            self.scheduler.load_state_dict(state["scheduler_state_dict"])
        apply_plan(self.model, plan_from_text(state["precision_plan"]))
        self.model.load_state_dict(saved)
        self.epoch, self.valid_metrics = state["epoch"], state["valid_metrics"]
        self.progress.history = state["history"]
        self.progress.best_valid_metrics = state["best_valid_metrics"]

    def _resume(self, path: Path) -> None:
        state = ranks.on_first_rank(lambda: checkpoints.read_checkpoint(path))
        if self.settings.load_best_on_end:
            best = state.get("best_model_state_dict")
            self.progress.best_weights = best or ranks.on_first_rank(lambda: _best_beside(path))
        try:
            if self.optimizer and state["optimizer_state_dict"]:
                compare_optimizers(self.optimizer, state)
                compare_schedules(self.scheduler, self.settings.scheduler_step, state)
            self.restore(state)
        except (ValueError, KeyError) as error:
            raise CheckpointError(f"{path} does not fit this run: {error}.") from error
        self.optimizer_settings = state.get("optimizer_settings", self.optimizer_settings)
        if len(state["random_states"]) == ranks.world_size():
            own = state["random_states"][ranks.rank()]
            checkpoints.set_random_state(own, self.loaders.values(), self.device)
        else:
            checkpoints.seed_everything(
                self.settings.initial_seed + ranks.rank() + 1000 * self.epoch
            )
        latest = self.settings.logdir and self.settings.logdir / "checkpoints" / "last_full.pth"
        self.progress.may_replace_another_run = not latest or path.resolve() != latest.resolve()
        say(f"Resuming after epoch {self.epoch}, from {path}.")


def _best_beside(path: Path) -> dict[str, Any] | None:
    best = path.with_name("best.pth")
    if not best.exists():
        return None
    return checkpoints.read_checkpoint(best, full=False)["model_state_dict"]


def say(message: str) -> None:
    if ranks.rank() == 0:
        print(message, flush=True)
