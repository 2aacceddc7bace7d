"""Catalyst's SupervisedRunner."""

import inspect
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ampcourse._containers import map_tensors
from ampcourse._names import did_you_mean, refuse_unknown
from ampcourse._patching import replaced
from ampcourse.emulation.switch import emulate_gpu
from ampcourse.precision.applying import set_up
from ampcourse.precision.masters import ApexMasters
from ampcourse.precision.model import policy_of
from ampcourse.precision.optimizer import MixedOptimizer, scaler_for, wrapper_of
from ampcourse.precision.plan_files import plan_from_text
from ampcourse.precision.plans import apply_plan
from ampcourse.precision.policy import Policy
from ampcourse.training import ranks
from ampcourse.training.checkpoints import read_checkpoint, seed_everything
from ampcourse.training.handlers import (
    BatchKeys,
    Criterion,
    Keys,
    WithCriterion,
    WithOwnLoss,
    WithOwnMethod,
)
from ampcourse.training.launch import run_on_ranks
from ampcourse.training.settings import Settings, distribution, precision_policy
from ampcourse.training.stage import Progress, Stage

PathLike = str | os.PathLike[str]
Loaders = Mapping[str, Iterable[Any]]

# Catalyst 22's names for the arguments of `train`
_LATER_SPELLINGS = {
    "valid_metric": "main_metric",
    "minimize_valid_metric": "minimize_metric",
    "seed": "initial_seed",
    "ddp": "distributed",
}


class SupervisedRunner:
    """Trains a model on batches that are (input, target) pairs, or dicts with these keys.

    After `train`, `history` has one dict of metrics for each epoch, `epoch_metrics` is the last of
    them, and `valid_metrics` and `best_valid_metrics` are those of the validation loader.

    A subclass may override `_handle_batch(self, batch)`, or `handle_batch`, in place of the forward
    pass. It sets `self.output` for the criterion, or `self.batch_metrics["loss"]`.

    Args:
        model: It may also be given to `train`.
        device: By default CUDA if there is one.
        input_key: The key, or keys, of a batch's input.
        output_key: The key of the output, if the model returns a dict.
        input_target_key: The key of a batch's target.
        target_key: Catalyst 22's name for `input_target_key`.

    Example:
        >>> ampcourse.SupervisedRunner(model).train(
        ...     criterion=torch.nn.CrossEntropyLoss(),
        ...     optimizer=optimizer,
        ...     loaders={"train": [(images, labels)]},
        ...     fp16=True,
        ... )
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        device: torch.device | str | None = None,
        input_key: Keys = "features",
        output_key: str = "logits",
        input_target_key: str = "targets",
        *,
        target_key: str | None = None,
    ) -> None:
        if target_key and input_target_key not in ("targets", target_key):
            raise TypeError("target_key and input_target_key mean the same. Give only one.")
        self.model, self.device = model, device
        self.optimizer: MixedOptimizer | None = None
        self.history: list[dict[str, Any]] = []
        self.epoch_metrics: dict[str, Any] = {}
        self.valid_metrics: dict[str, float] = {}
        self.best_valid_metrics: dict[str, float] = {}
        self.output: Any = None
        self.batch_metrics: dict[str, Any] = {}
        self._keys = BatchKeys(input_key, output_key, target_key or input_target_key)

    def train(
        self,
        *,
        model: nn.Module | None = None,
        criterion: Criterion | None = None,
        optimizer: Optimizer | None = None,
        scheduler: Any = None,
        loaders: Loaders | None = None,
        logdir: PathLike | None = None,
        resume: PathLike | None = None,
        num_epochs: int = 1,
        valid_loader: str = "valid",
        main_metric: str = "loss",
        minimize_metric: bool | None = None,
        verbose: bool = False,
        fp16: bool | Mapping[str, Any] | None = None,
        distributed: bool | Mapping[str, Any] = False,
        initial_seed: int = 42,
        load_best_on_end: bool = False,
        guard: bool = False,
        max_grad_norm: float | None = None,
        accumulation_steps: int = 1,
        scheduler_step: str = "epoch",
        metrics: Mapping[str, Any] | None = None,
        **unsupported: Any,
    ) -> None:
        """Train until epoch `num_epochs`. docs/runner.md describes the arguments."""
        known = [name for name in inspect.signature(self.train).parameters if name != "unsupported"]
        refuse_unknown(unsupported, [*known, *_LATER_SPELLINGS], "train")
        chosen = _in_our_spelling(
            unsupported,
            main_metric=main_metric,
            minimize_metric=minimize_metric,
            initial_seed=initial_seed,
            distributed=distributed,
        )
        self._take_model(model)
        if not (criterion is None or callable(criterion)):
            raise TypeError(f"criterion is {criterion!r}. Give a loss function, or leave it out.")
        if not isinstance(loaders, Mapping) or not loaders:
            raise TypeError('loaders must be a dict, such as {"train": ..., "valid": ...}.')
        if optimizer is None and any(name.startswith("train") for name in loaders):
            raise TypeError('A loader whose name starts with "train" needs an optimizer.')
        settings = Settings(
            policy=precision_policy(fp16),
            distribution=distribution(chosen.pop("distributed")),
            logdir=None if logdir is None else Path(logdir).expanduser(),
            num_epochs=num_epochs,
            valid_loader=validation_loader(valid_loader, loaders),
            verbose=verbose,
            load_best_on_end=load_best_on_end,
            max_grad_norm=max_grad_norm,
            accumulation_steps=accumulation_steps,
            guard=guard,
            scheduler_step=scheduler_step,
            metrics={} if metrics is None else metrics,
            **chosen,
        )
        if not self._has_own_method():
            settings.require_known_main_metric()
        settings.require_a_direction(scheduler)
        parts = (criterion, optimizer, scheduler, loaders, settings, Progress())
        resume_from = None if resume is None else Path(resume).expanduser()

        if settings.distribution.world_size > 1 and not ranks.was_launched():
            count = settings.distribution.world_size
            results = run_on_ranks(
                _train_on_rank, self, parts, resume_from, world_size=count, timeout=None
            )
            stage = self.make_stage(*parts)
            stage.restore(results[0])
        else:
            ranks.join_if_launched()
            stage = self.make_stage(*parts)
            stage.run(resume_from)
        self.history, self.epoch_metrics = stage.progress.history, stage.progress.history[-1]
        self.valid_metrics = stage.valid_metrics
        self.best_valid_metrics = stage.progress.best_valid_metrics

    def predict_loader(
        self,
        *,
        loader: Iterable[Any],
        model: nn.Module | None = None,
        resume: PathLike | None = None,
        fp16: bool | Mapping[str, Any] | None = None,
        initial_seed: int = 42,
    ) -> Iterator[dict[str, Any]]:
        """Yield `predict_batch` of each batch. `resume` is any checkpoint, such as best.pth."""
        model, policy = self._take_model(model), precision_policy(fp16)
        if resume is not None:
            state = read_checkpoint(Path(resume).expanduser(), full=False)
            model.load_state_dict(state["model_state_dict"])
            apply_plan(model, plan_from_text(state["precision_plan"]))
        self._move(model, None)
        if policy != Policy():
            self._with_policy(model, None, policy)
        seed_everything(initial_seed)
        return (self._predict(batch, policy) for batch in loader)

    def predict_batch(self, batch: Any) -> dict[str, Any]:
        """The model's outputs by name, in evaluation mode. The batch needs no target."""
        model, device = self._take_model(None), self._device()
        args, kwargs, _ = map_tensors(lambda t: t.to(device), self._keys.without_target(batch))
        with torch.no_grad():
            return self._by_name(model.to(device).eval()(*args, **kwargs))

    def _predict(self, batch: Any, policy: Policy) -> dict[str, Any]:
        """Predict one batch. The contexts end with it, so the caller's loop runs under none."""
        device, applied = self._device().type, policy_of(self._take_model(None))
        with ExitStack() as contexts:
            if device == "cpu" and (applied or policy).is_16_bit:
                contexts.enter_context(emulate_gpu())
            if policy.autocast:
                contexts.enter_context(torch.autocast(device, policy.autocast))
            return self.predict_batch(batch)

    def make_stage(
        self,
        criterion: Criterion | None,
        optimizer: Optimizer | None,
        scheduler: Any,
        loaders: Loaders,
        settings: Settings,
        progress: Progress,
    ) -> Stage:
        """What `train` and `ampcourse run` share: move the model, and set up its precision.

        :meta private:
        """
        model, device = self._take_model(None), self._device()
        self._move(model, optimizer)
        if isinstance(criterion, nn.Module):
            criterion.to(device)
        self.optimizer = self._with_policy(model, optimizer, settings.policy)
        handler = (WithCriterion if criterion is not None else WithOwnLoss)(self._keys, criterion)
        if self._has_own_method():
            self.criterion = criterion
            handler = WithOwnMethod(self._keys, criterion, self._call_own_method)
        return Stage(model, handler, self.optimizer, scheduler, loaders, settings, device, progress)

    def _take_model(self, model: nn.Module | None) -> nn.Module:
        self.model = self.model if model is None else model
        if not isinstance(self.model, nn.Module):
            raise TypeError("The runner needs a model that is a torch module.")
        if isinstance(self.model, DistributedDataParallel):
            raise TypeError("Pass the plain model. On several ranks, train wraps it in DDP itself.")
        return self.model

    def _device(self) -> torch.device:
        return torch.device(self.device or ("cuda" if torch.cuda.is_available() else "cpu"))

    def _move(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        device = self._device()
        moves = any(weight.device.type != device.type for weight in model.parameters())
        if moves and optimizer and wrapper_of(optimizer):
            raise ValueError(
                f"The optimizer was set up for mixed precision before the model was on {device}. "
                "Move the model first, or pass the plain optimizer."
            )
        model.to(device)
        if moves and optimizer and optimizer.state:
            # Loading puts the state where the weights are now. Adagrad has one from the start.
            optimizer.load_state_dict(optimizer.state_dict())

    def handle_batch(self, batch: Any) -> None:
        """Catalyst 22's name for `_handle_batch`."""
        self._handle_batch(batch)

    def _handle_batch(self, batch: Any) -> None:
        args, kwargs, _ = self._keys.without_target(batch)
        self.output = self._by_name(self.model(*args, **kwargs))  # type: ignore[misc]

    def _by_name(self, result: Any) -> dict[str, Any]:
        return dict(result) if isinstance(result, Mapping) else {self._keys.output: result}

    def _has_own_method(self) -> bool:
        names = ("handle_batch", "_handle_batch")
        return any(getattr(type(self), n) is not getattr(SupervisedRunner, n) for n in names)

    def _call_own_method(self, model: nn.Module, batch: Any, loader: str) -> tuple[Any, Any]:
        self.output, self.batch_metrics = None, {}
        self.loader_key, self.is_train_loader = loader, loader.startswith("train")
        with ExitStack() as meanwhile:
            meanwhile.enter_context(replaced(self, "model", model))  # On several ranks, in DDP
            if self.optimizer:
                meanwhile.enter_context(replaced(self.optimizer, "step", _refuse_own_step))
            self.handle_batch(batch)
        output, metrics, self.output, self.batch_metrics = self.output, self.batch_metrics, None, {}
        return output, dict(metrics)

    def _with_policy(
        self, model: nn.Module, optimizer: Optimizer | None, policy: Policy
    ) -> MixedOptimizer | None:
        """Apply the policy, also to a model or an optimizer that has been set up before."""
        applied, wrapper = policy_of(model), wrapper_of(optimizer) if optimizer else None
        if policy == Policy() and isinstance(optimizer, MixedOptimizer):
            return optimizer
        if applied and applied != policy:
            raise ValueError(
                "This model was set up for another precision, by amp.initialize or an earlier "
                "call. "
                "Pass the same fp16 setting, or load its weights into a fresh model."
            )
        if wrapper and applied:
            return wrapper
        if wrapper:
            raise ValueError(
                "This optimizer is set up already. Pass the plain one, or leave fp16 out."
            )
        if policy.weights is not None and not applied:
            return next(iter(set_up([model], [optimizer] if optimizer else [], policy)), None)
        if optimizer is None:
            return None
        kind = ApexMasters if policy.master_weights else MixedOptimizer
        wrapper = kind(optimizer, scaler_for(optimizer, policy.loss_scale))
        if isinstance(wrapper, ApexMasters) and isinstance(self.optimizer, ApexMasters):
            wrapper.take_digits_from(self.optimizer)
        if not applied:
            wrapper.release()  # Autocast leaves no trace on the model, so leave none here.
        return wrapper


def _in_our_spelling(later: dict[str, Any], **ours: Any) -> dict[str, Any]:
    defaults = inspect.signature(SupervisedRunner.train).parameters
    for name, value in later.items():
        own = _LATER_SPELLINGS[name]
        if ours[own] not in (defaults[own].default, value):
            raise TypeError(f"{name} and {own} mean the same. Give only one.")
        ours[own] = value
    return ours


def _refuse_own_step(*args: Any, **kwargs: Any) -> None:
    raise RuntimeError(
        "The runner does the backward pass and the step itself, with the loss scale. Take them "
        'out of _handle_batch, and set self.batch_metrics["loss"].'
    )


def validation_loader(name: str, loaders: Mapping[str, Any]) -> str:
    if name in loaders:
        return name
    if len(loaders) == 1 and name == "valid":
        return next(iter(loaders))
    raise ValueError(
        f'valid_loader is "{name}", but the loaders are '
        f"{', '.join(loaders)}.{did_you_mean(name, loaders)}"
    )


def _train_on_rank(runner: SupervisedRunner, parts: tuple[Any, ...], resume: Path | None) -> Any:
    stage = runner.make_stage(*parts)
    stage.run(resume)
    state = stage.state()
    return state if ranks.rank() == 0 else None
