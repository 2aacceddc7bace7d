"""The runner's options, checked before anything is trained or written."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ampcourse._names import did_you_mean, refuse_unknown
from ampcourse.precision.opt_levels import OVERRIDES, level_policy
from ampcourse.precision.policy import Policy, autocast_policy, parse_dtype


def precision_policy(fp16: Any) -> Policy:
    """Read Catalyst's `fp16` argument."""
    if fp16 is None or isinstance(fp16, bool):
        return autocast_policy(torch.float16) if fp16 else Policy()
    if not isinstance(fp16, Mapping):
        raise TypeError(
            f'fp16 is {fp16!r}. Use True, dict(amp=True) or dict(apex=True, opt_level="O1").'
        )
    refuse_unknown(fp16, ("amp", "apex", "opt_level", *OVERRIDES), "fp16")
    options = dict(fp16)
    amp, apex = options.pop("amp", None), options.pop("apex", None)
    if amp and apex:
        raise ValueError("fp16 asks for both amp and apex. Choose one of the two back ends.")
    if amp:
        refuse_unknown(options, ("dtype",), "fp16 with amp=True")
        return autocast_policy(options.get("dtype", torch.float16))
    if apex or (apex is None and "opt_level" in options):
        return level_policy(**options)
    if options:
        raise ValueError(
            f"fp16 sets {', '.join(options)}, but no back end. Add amp=True or apex=True."
        )
    return Policy()


@dataclass(frozen=True)
class Distribution:
    """The settings for training on several ranks.

    `world_size` is the number of local ranks to launch, where no launcher has done so.
    """

    world_size: int = 1
    gradient_compression: torch.dtype | None = None
    find_unused_parameters: bool = False


def distribution(given: Any) -> Distribution:
    """Read the `distributed` argument: a flag, or a mapping of Distribution's fields."""
    if given is None or given is False:
        return Distribution()
    if given is not True and not isinstance(given, Mapping):
        raise TypeError(
            f"distributed is {given!r}. Use True, or a mapping such as dict(world_size=4)."
        )
    options = {} if given is True else dict(given)
    refuse_unknown(options, [each.name for each in fields(Distribution)], "distributed")
    _require_count("world_size", options.setdefault("world_size", torch.cuda.device_count() or 2))
    if options.get("gradient_compression") is not None:
        options["gradient_compression"] = parse_dtype(
            options["gradient_compression"], "gradient_compression"
        )
    return Distribution(**options)


@dataclass
class Settings:
    """One stage of training, apart from the model, the data and the optimizer."""

    policy: Policy
    distribution: Distribution
    logdir: Path | None
    num_epochs: int
    valid_loader: str
    main_metric: str
    minimize_metric: bool | None
    verbose: bool
    initial_seed: int
    load_best_on_end: bool
    max_grad_norm: float | None
    accumulation_steps: int
    guard: bool
    stage: str = "train"
    scheduler_step: str = "epoch"
    metrics: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _require_count("num_epochs", self.num_epochs)
        _require_count("accumulation_steps", self.accumulation_steps)
        if not isinstance(self.initial_seed, int) or not 0 <= self.initial_seed < 2**31:
            raise ValueError(
                f"initial_seed is {self.initial_seed!r}. Use an integer from 0 to 2**31."
            )
        limit = self.max_grad_norm
        if limit is not None and not (isinstance(limit, int | float) and limit > 0):
            raise ValueError(f"max_grad_norm is {limit!r}. Use a positive number, or None.")
        if self.scheduler_step not in ("epoch", "update"):
            raise ValueError(f'scheduler_step is {self.scheduler_step!r}. Use "epoch" or "update".')
        if not isinstance(self.metrics, Mapping) or "loss" in self.metrics:
            raise TypeError('metrics must be a dict, such as {"f1": f1}, without the name "loss".')
        for name, metric in self.metrics.items():
            if isinstance(metric, type) or not (callable(metric) or hasattr(metric, "compute")):
                raise TypeError(
                    f'The metric "{name}" is {metric!r}. Give a function of (output, target), or '
                    "an object with reset, update and compute."
                )

    def require_known_main_metric(self) -> None:
        known = list(dict.fromkeys(("loss", "accuracy", *self.metrics)))
        if self.main_metric not in known:
            raise ValueError(
                f"main_metric is {self.main_metric!r}.{did_you_mean(self.main_metric, known)} "
                f"Use one of: {', '.join(known)}."
            )

    @property
    def less_is_better(self) -> bool | None:
        """Whether to minimise the main metric, or None if neither caller nor metric says."""
        if self.minimize_metric is not None:
            return self.minimize_metric
        higher = getattr(self.metrics.get(self.main_metric), "higher_is_better", None)
        known = {"loss": True, "accuracy": False}.get(self.main_metric)
        return known if higher is None else not higher

    def require_a_direction(self, scheduler: Any) -> None:
        if self.less_is_better is None:
            raise ValueError(
                f"Say whether less {self.main_metric} is better: minimize_metric=True or False."
            )
        mode = "min" if self.less_is_better else "max"
        if isinstance(scheduler, ReduceLROnPlateau) and scheduler.mode != mode:
            raise ValueError(
                f'ReduceLROnPlateau has mode="{scheduler.mode}", so it would lower the rate while '
                f'the {self.main_metric} improves. Give it mode="{mode}", or set minimize_metric.'
            )


def _require_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} is {value!r}. Use a whole number, 1 or more.")
