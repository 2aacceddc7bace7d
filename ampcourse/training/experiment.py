"""Train from YAML files. Every stage is built once, to find all faults, before the first step."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ampcourse._names import did_you_mean
from ampcourse.precision.opt_levels import OVERRIDES
from ampcourse.precision.policy import Policy
from ampcourse.training import components, config, ranks
from ampcourse.training.checkpoints import (
    CheckpointError,
    own_logdir,
    read_checkpoint,
    seed_everything,
)
from ampcourse.training.components import Component, component
from ampcourse.training.config import Args, Block, DistributedParams, block_at
from ampcourse.training.launch import run_on_ranks
from ampcourse.training.runner import SupervisedRunner, validation_loader
from ampcourse.training.settings import Settings, distribution, precision_policy
from ampcourse.training.stage import Progress, say
from ampcourse.training.yaml_reader import read_documents


@dataclass(frozen=True)
class _PlannedStage:
    criterion: Component
    optimizer: Component
    scheduler: Component | None
    loaders: dict[str, DataLoader[Any]]
    settings: Settings

    def build(self, model: nn.Module) -> tuple[Any, Any, Any]:
        optimizer = self.optimizer.build(model.parameters())
        return self.criterion.build(), optimizer, self.scheduler and self.scheduler.build(optimizer)


class Experiment:
    """A run that config files describe. The command's `flags` override the files' `args`."""

    def __init__(self, paths: list[Path], flags: Mapping[str, Any]) -> None:
        self._paths, self._flags = paths, flags
        document = read_documents(paths)
        top = Block(document, document.values, ((),))
        if (version := top.parsed(config.TopLevel).format_version) > config.FORMAT:
            raise top.error(
                "format_version",
                f"this ampcourse reads up to {config.FORMAT}, not {version}. Upgrade it.",
            )
        args_block = block_at(document, ("args",))
        # A back end on the command line replaces the file's, whichever that is.
        chosen = {"amp": False, "apex": False} if flags.get("amp") or flags.get("apex") else {}
        self.args = args_block.parsed(Args).model_copy(update=chosen | dict(flags))
        if self.args.amp and self.args.apex:
            raise args_block.error("amp", "amp and apex are both on. Choose one.")
        if self.args.expdir:
            if not (expdir := Path(self.args.expdir).expanduser()).is_dir():
                raise args_block.error("expdir", f"there is no folder {self.args.expdir}.")
            sys.path.insert(0, str(expdir.resolve()))

        block = block_at(document, ("distributed_params",))
        params = block.parsed(DistributedParams)
        with block.blamed("opt_level"):
            self._policy, self._description = _choose_precision(self.args, params)
        options = params.model_dump(
            include={"world_size", "gradient_compression", "find_unused_parameters"},
            exclude_none=True,
        )
        self._distribution = distribution(
            options if self.args.distributed else options | {"world_size": 1}
        )
        self._logdir = Path(self.args.logdir or Path("logs", paths[0].stem)).expanduser()

        self._datasets: dict[str, Any] = {}
        seed_everything(self.args.seed)
        self.model = component(block_at(document, ("model_params",)), components.MODEL).build()
        stages = config.stage_blocks(document)
        self.stages = [self._plan(number, *stage) for number, stage in enumerate(stages.items())]

    def _plan(self, number: int, name: str, blocks: dict[str, Block]) -> _PlannedStage:
        params = blocks["stage_params"].parsed(config.StageParams)
        scheduled = blocks["scheduler_params"].values
        planned = {
            "criterion": component(blocks["criterion_params"], components.CRITERION),
            "optimizer": component(blocks["optimizer_params"], components.OPTIMIZER),
        }
        scheduler = (
            component(blocks["scheduler_params"], components.SCHEDULER) if scheduled else None
        )
        loaders = self._loaders(blocks["data_params"])
        with blocks["stage_params"].blamed("valid_loader"):
            params.valid_loader = validation_loader(params.valid_loader, loaders)
        with blocks["stage_params"].blamed("metrics"):
            metrics = {
                k: components.resolve(v, components.METRIC) for k, v in params.metrics.items()
            }
        with blocks["stage_params"].blamed("metrics"):
            settings = Settings(
                policy=self._policy,
                distribution=self._distribution,
                logdir=self._logdir,
                verbose=self.args.verbose,
                initial_seed=(self.args.seed + 1000 * number) % 2**31,
                stage=name,
                metrics=metrics,
                **params.model_dump(exclude={"metrics"}),
            )
        with blocks["stage_params"].blamed("main_metric"):
            settings.require_known_main_metric()
        stage = _PlannedStage(**planned, scheduler=scheduler, loaders=loaders, settings=settings)
        criterion, _, built = stage.build(self.model)
        with blocks["stage_params"].blamed("minimize_metric"):
            settings.require_a_direction(built)
        with blocks["criterion_params"].blamed("reduction"):
            _require_one_number(criterion)
        if isinstance(built, ReduceLROnPlateau) and params.scheduler_step == "update":
            raise blocks["stage_params"].error(
                "scheduler_step", "ReduceLROnPlateau can step only by epoch."
            )
        return stage

    def _loaders(self, block: Block) -> dict[str, DataLoader[Any]]:
        own_keys = tuple(config.LoaderParams.model_fields)
        source = component(block, components.DATASET, own_keys)
        params = block.only(own_keys).parsed(config.LoaderParams)
        key = repr((source.factory, source.arguments))
        if key not in self._datasets:
            self._datasets[key] = source.build()
        datasets = self._datasets[key]
        if isinstance(datasets, Dataset):
            datasets = (datasets,)
        if isinstance(datasets, list | tuple) and len(datasets) in (1, 2):
            datasets = dict(zip(("train", "valid"), datasets, strict=False))
        if not isinstance(datasets, Mapping) or not datasets:
            raise block.error(
                "dataset", "it should return (train, valid) data sets, or a dict of them."
            )
        loaders = {}
        for name, dataset in datasets.items():
            trains = name.startswith("train")
            with block.blamed("dataset"):
                loaders[name] = DataLoader(
                    dataset,
                    params.batch_size,
                    shuffle=params.shuffle and trains and not isinstance(dataset, IterableDataset),
                    num_workers=params.num_workers,
                    drop_last=params.drop_last and trains,
                )
        return loaders

    def run(self) -> None:
        if self._distribution.world_size > 1 and not ranks.was_launched():
            count = self._distribution.world_size
            run_on_ranks(_run_on_rank, self._paths, self._flags, world_size=count, timeout=None)
            return
        ranks.join_if_launched()
        resume = Path(self.args.resume).expanduser() if self.args.resume else None
        stages = self.stages[self._stage_of(resume) if resume else 0 :]
        say(f"{self._description} Results go to {self._logdir}.")
        runner, progress = SupervisedRunner(self.model), Progress()
        with own_logdir(self._logdir):  # Between the stages too
            for planned in stages:
                runner.make_stage(
                    *planned.build(self.model), planned.loaders, planned.settings, progress
                ).run(resume)
                resume = None

    def _stage_of(self, resume: Path) -> int:
        name = ranks.on_first_rank(lambda: read_checkpoint(resume)["stage"])
        names = [stage.settings.stage for stage in self.stages]
        if name not in names:
            raise CheckpointError(
                f'{resume} is of the stage "{name}". This config has {", ".join(names)}.'
            )
        return names.index(name)


def _require_one_number(criterion: Any) -> None:
    """Raise unless the criterion reduces a batch to one number.

    Torch's losses look at their reduction only when they are called.
    """
    allowed = ["mean", "sum", *["batchmean"] * isinstance(criterion, nn.KLDivLoss)]
    reduction = getattr(criterion, "reduction", "mean")
    if type(criterion).__module__.startswith("torch.") and reduction not in allowed:
        raise ValueError(
            f"it should be {' or '.join(allowed)}, not {reduction!r}."
            + did_you_mean(reduction, allowed)
        )


def _choose_precision(args: Args, params: DistributedParams) -> tuple[Policy, str]:
    apex = params.model_dump(include={"opt_level", *OVERRIDES}, exclude_none=True)
    dtype = {"dtype": apex["dtype"]} if "dtype" in apex else {}
    if args.amp:
        overridden = ", ".join(f"{key} {apex[key]}" for key in apex if key != "dtype")
        wins = f" --amp wins over the file's {overridden}." if overridden else ""
        return precision_policy({"amp": True} | dtype), f"Precision: native AMP.{wins}"
    if args.apex or "opt_level" in apex:
        return precision_policy(
            {"apex": True} | apex
        ), f"Precision: Apex {apex.get('opt_level', 'O1')}."
    unused = (
        f" Without an opt_level, --amp or --apex, {', '.join(apex)} has no effect." if apex else ""
    )
    return Policy(), f"Precision: fp32.{unused}"


def _run_on_rank(paths: list[Path], flags: Mapping[str, Any]) -> None:
    Experiment(paths, flags).run()
