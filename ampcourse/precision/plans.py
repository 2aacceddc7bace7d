"""Precision plans: which modules compute in which type."""

import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ampcourse._names import did_you_mean
from ampcourse._torch_internals import latest_node_number
from ampcourse.precision.layer_precision import LayerPrecision, is_layer
from ampcourse.precision.model import MixedForward
from ampcourse.precision.naming import (
    Pattern,
    all_names,
    is_never_called,
    matching,
    named_modules,
    parent_name,
    unwrap,
)
from ampcourse.precision.plan_files import Plan, read_plan, say_how_to_load, write_plan
from ampcourse.precision.policy import parse_dtype
from ampcourse.precision.renaming import in_the_names_of


def set_precision(model: nn.Module, pattern: Pattern, dtype: torch.dtype | str | None) -> list[str]:
    """Make the modules that match a name, a glob, a class or a list of those compute in `dtype`.

    None undoes it. Call it between steps, not between a forward and its backward pass. It returns
    the names set.

    Args:
        model: The whole model. It may be wrapped, compiled or in DDP.
        pattern: Which modules. "" is the model itself.
        dtype: torch.float32, torch.float16, torch.bfloat16 or None.

    Example:
        >>> assert ampcourse.set_precision(model, "conv*", torch.float32) == ["conv1", "conv2"]
    """
    chosen = None if dtype is None else parse_dtype(dtype, allow_fp32=True)
    modules = dict(all_names(model))
    names = matching(modules, pattern)
    idle = [name for name in names if chosen and is_never_called(modules, name)]
    if unserved := [name for name in idle if parent_name(name) not in names]:
        parent = parent_name(unserved[0])
        problem = (
            f'"{unserved[0]}" is never called: its parent, a {type(modules[parent]).__name__}, '
            f'only reads its weights, so a setting would do nothing. Set "{parent}" instead.'
        )
        if len(idle) == len(names):
            raise ValueError(problem)
        warnings.warn(f"{len(unserved)} of the matches are left out. {problem}", stacklevel=2)

    targets = {modules[name] for name in names if name not in idle}
    first_names = [name for name, module in named_modules(model).items() if module in targets]
    plan = {name: kept for name, kept in precision_plan(model).items() if name not in first_names}
    apply_plan(model, plan | (dict.fromkeys(first_names, chosen) if chosen else {}))
    return first_names


def precision_plan(model: nn.Module) -> Plan:
    """The modules that have been set, by name.

    Args:
        model: The whole model. It may be wrapped, compiled or in DDP.

    Example:
        >>> ampcourse.set_precision(model, "linear", torch.float32)
        >>> assert ampcourse.precision_plan(model) == {"linear": torch.float32}
    """
    plan, modules = {}, named_modules(model)
    for name, module in modules.items():
        if (layer := _layer_of(module)) is None or layer.dtype is None:
            continue
        # Merging an adapter takes away the parent that was set, and leaves the layer as it was.
        if layer.own or (name and layer.dtype != planned_type(modules[parent_name(name)])):
            plan[name] = layer.dtype
    return plan


def apply_plan(model: nn.Module, plan: Mapping[str, torch.dtype]) -> None:
    """Replace the model's whole plan."""
    modules = named_modules(model)
    for name in plan.keys() - modules.keys():
        raise ValueError(f'The model has no module "{name}".{did_you_mean(name, modules)}')
    # The model may be a part of a larger one that has a plan.
    top = _layer_of(modules[""])
    effective: dict[str, torch.dtype | None] = {}
    from_above = top.inherited if top else None
    is_planned = bool(plan or from_above)
    with_setting = {inner for name in plan for inner in modules[name].modules()}
    # By all of its names, since a shared module has several parents.
    paths = [name.split(".") for name, module in all_names(model) if module in with_setting]
    above = {".".join(path[:depth]) for path in paths for depth in range(len(path))}
    for name, module in modules.items():
        inherited = effective[parent_name(name)] if name else from_above
        layer = LayerPrecision(plan.get(name), inherited, is_layer(module), name in above)
        effective[name] = layer.dtype
        forward = MixedForward.install(module)
        forward.layer = layer if is_planned else None
        forward.remove_if_idle()
        if is_planned and hasattr(type(module), "save_pretrained"):
            vars(module).setdefault("save_pretrained", _SavesItsPlan(module))
        elif isinstance(vars(module).get("save_pretrained"), _SavesItsPlan):
            del vars(module)["save_pretrained"]


class _SavesItsPlan:
    """Takes the place of a Hugging Face model's `save_pretrained` while the model has a plan."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        result = type(self.model).save_pretrained(self.model, save_directory, *args, **kwargs)
        if kwargs.get("is_main_process", True):
            save_plan_beside_weights(self.model, Path(save_directory))
        return result


def _layer_of(module: nn.Module) -> LayerPrecision | None:
    forward = MixedForward.of(module)
    return forward.layer if forward else None


def keep_for_earlier_passes(model: nn.Module) -> Callable[[], None]:
    """Note the plan before a change, and return a function to call after the change.

    Passes that have not had their backward pass yet are then recomputed under their own plan.
    """
    last = latest_node_number()
    before = {module: _layer_of(module) for module in named_modules(model).values()}

    def remember() -> None:
        for module, layer in before.items():
            MixedForward.install(module).former_layers.append((last, layer))

    return remember


def planned_type(module: nn.Module) -> torch.dtype | None:
    """What has been set for the module, or for the nearest of its parents."""
    layer = _layer_of(module)
    return layer.dtype if layer else None


def save_plan(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write the model's precision plan to a file.

    Args:
        model: The whole model. It may be wrapped, compiled or in DDP.
        path: The JSON file, which is replaced. Or a folder, which gets a precision_plan.json.
            A name that ends in a slash is a folder, which is made if need be.

    Example:
        >>> ampcourse.save_plan(model, "plan.json")
    """
    if os.fspath(path).endswith(("/", os.sep)):
        Path(path).mkdir(parents=True, exist_ok=True)
    write_plan(precision_plan(model), Path(path))


def save_plan_beside_weights(model: nn.Module, folder: Path) -> None:
    """Write the plan into a folder, with the type that the model inherits from a larger one."""
    from_above = planned_type(unwrap(model))
    plan = precision_plan(model) | ({"": from_above} if from_above else {})
    folder.mkdir(parents=True, exist_ok=True)
    write_plan(plan, folder)
    if plan:
        say_how_to_load(str(folder))


def load_plan(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Replace the model's plan by a saved one. After an error the model is as it was.

    A plan that was made on a PEFT model also loads into the base model or the merged one.

    Args:
        model: The whole model. It may be wrapped, compiled or in DDP.
        path: A file that `save_plan` wrote, a folder that Trainer or `save_pretrained` wrote,
            or a checkpoint of Lightning or of the runner.

    Example:
        >>> ampcourse.save_plan(model, "plan.json")
        >>> ampcourse.load_plan(model, "plan.json")
    """
    try:
        apply_plan(model, in_the_names_of(model, read_plan(Path(path))))
    except ValueError as error:
        raise ValueError(f"Cannot load the precision plan {path}. {error}") from None
