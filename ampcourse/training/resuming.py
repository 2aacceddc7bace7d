"""Whether a resumed run is given the optimizer and the schedule that its checkpoint had."""

import copy
import inspect
import warnings
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ampcourse.precision.optimizer import MixedOptimizer
from ampcourse.training import ranks

_ADVICE = (
    "A schedule cannot change in mid-run. Pass the same one, or load the checkpoint's "
    "model_state_dict and begin a new run"
)


def optimizer_settings(optimizer: MixedOptimizer) -> dict[str, Any]:
    """Return an optimizer's settings. Call this before a scheduler has changed them."""
    return {
        "class": type(optimizer.optim).__name__,
        "groups": [_numbers(group) for group in optimizer.param_groups],
    }


def compare_optimizers(given: MixedOptimizer, state: dict[str, Any]) -> None:
    """Raise ValueError for another kind, and warn of each setting that the checkpoint overrules."""
    now, saved = optimizer_settings(given), state["optimizer_state_dict"]["param_groups"]
    began = state.get("optimizer_settings") or {"class": now["class"], "groups": saved}
    # A checkpoint need not name the class. Those of one class differ only by what torch has added.
    lacking = given.defaults.keys() - saved[0].keys()
    foreign = saved[0].keys() - given.param_groups[0].keys() - {"initial_lr", "ampcourse_scaler"}
    if began["class"] != now["class"] or (lacking and foreign):
        theirs = began["class"] if began["class"] != now["class"] else "of another kind"
        raise ValueError(
            f"its optimizer is {theirs}, and this one is {now['class']}. To change optimizers, "
            "load the checkpoint's model_state_dict and begin a new run"
        )
    overruled = {
        f"{key}={_numbers(first)[key]} in place of {value}"
        for own, first, last in zip(now["groups"], began["groups"], saved, strict=False)
        for key, value in own.items()
        if key in _numbers(first) and value not in (_numbers(first)[key], _numbers(last).get(key))
    }
    if overruled and ranks.rank() == 0:
        warnings.warn(
            "A resumed run keeps the optimizer of its checkpoint, which began with "
            f"{', '.join(sorted(overruled))}. To change that, load the checkpoint's "
            "model_state_dict and begin a new run.",
            stacklevel=1,
        )


def compare_schedules(given: Any, steps_by: str, state: dict[str, Any]) -> None:
    """Raise ValueError for another schedule than the one that the checkpoint has followed."""
    if not (saved := state["scheduler_state_dict"]):
        return
    if given is None:
        raise ValueError(f"it has a schedule, and this run has none. {_ADVICE}")
    if (theirs := state.get("scheduler_step", steps_by)) != steps_by:
        raise ValueError(f"its schedule steps by {theirs}, and this one by {steps_by}. {_ADVICE}")
    _compare_settings(given, saved)
    _compare_rates(given, saved)


def _compare_rates(given: Any, saved: dict[str, Any]) -> None:
    """Compare two schedules by replaying the steps that were taken.

    That is needed because a state lacks some settings, such as LambdaLR's function.
    """
    if not type(given).__module__.startswith("torch.") or isinstance(given, ReduceLROnPlateau):
        return
    steps = saved.get("last_epoch", -1) - getattr(given, "last_epoch", 0)
    groups = [group | {"params": []} for group in given.optimizer.param_groups]
    # Another rate has had its warning.
    if steps < 0 or _first_rates(saved) != _first_rates(given.state_dict()):
        return
    stand_in = SimpleNamespace(param_groups=copy.deepcopy(groups), step=None)
    replay = copy.deepcopy(given, {id(given.optimizer): stand_in})
    with warnings.catch_warnings(action="ignore"):  # Torch misses the optimizer's own steps.
        for _ in range(steps):
            replay.step()
    own, theirs = ([*map(float, rates)] for rates in (replay.get_last_lr(), saved["_last_lr"]))
    if not np.allclose(own, theirs, rtol=1e-4, atol=0):
        raise ValueError(
            f"its schedule has come to a rate of {theirs}, where this one gives {own}. {_ADVICE}"
        )


def _first_rates(state: dict[str, Any]) -> Any:
    return state.get("_schedulers", [state])[0].get("base_lrs")


def _compare_settings(given: Any, saved: dict[str, Any]) -> None:
    """Compare a scheduler's settings with the saved ones, which would silently replace them."""
    state = given.state_dict()
    # A scheduler's settings are the entries of its state that its constructor takes. The rest is
    # its progress, except that OneCycleLR keeps its settings as phases.
    arguments = {*inspect.signature(type(given)).parameters, "schedule_phases"} - {"last_epoch"}
    settings = [key for key in state if key.lstrip("_") in arguments]
    if settings and not saved.keys() & settings:
        raise ValueError(f"its schedule is no {type(given).__name__}. {_ADVICE}")
    for key in filter(saved.__contains__, settings):
        own, theirs = state[key], saved[key]
        if key == "_schedulers" and len(own) == len(theirs):
            for part, saved_part in zip(getattr(given, key), theirs, strict=True):
                _compare_settings(part, saved_part)
        elif not np.array_equal(np.array(own, dtype=object), np.array(theirs, dtype=object)):
            name = key.lstrip("_")
            raise ValueError(f"its schedule has {name}={theirs}, and this one {own}. {_ADVICE}")


def _numbers(group: dict[str, Any]) -> dict[str, Any]:
    settings = {k: v for k, v in group.items() if isinstance(v, int | float | tuple)}
    if "initial_lr" in settings:  # A scheduler has set "lr" already.
        settings["lr"] = settings.pop("initial_lr")
    return settings
