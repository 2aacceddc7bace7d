"""Carry a plan over to the same model with other wrappers, such as PEFT's, or with none."""

import re

import torch
from torch import nn

from ampcourse._torch_internals import WRAPPERS_NAMES
from ampcourse.precision.naming import named_modules, parent_name
from ampcourse.precision.plan_files import Plan

# The names under which PEFT keeps the model, and each layer that it replaces
_PEFT_MODEL = r"base_model(\.model)?"
_PEFT_LAYERS = ("base_layer", "original_module", r"modules_to_save(\.\w+)?")
_ADDED = re.compile(rf"(?<![^.])({'|'.join((_PEFT_MODEL, *_PEFT_LAYERS, *WRAPPERS_NAMES))})(\.|$)")


def in_the_names_of(model: nn.Module, plan: Plan) -> Plan:
    """Translate a plan into this model's names for its modules.

    A name for which the model has no counterpart stays, so that applying the plan reports it.
    """
    modules = named_modules(model)
    by_plain_name = {_plain(name): name for name in reversed(modules)}  # The outermost one wins.
    renamed: Plan = {}
    for name, dtype in plan.items():
        own = name if name in modules else by_plain_name.get(_plain(name))
        if own is None and _plain(name) != name:
            own = _layer_of_adapter(_plain(name), by_plain_name, modules)
        own = name if own is None else own
        renamed[own] = torch.promote_types(dtype, renamed.get(own, dtype))
    return renamed


def _plain(name: str) -> str:
    return _ADDED.sub("", name).rstrip(".")


def _layer_of_adapter(
    name: str, by_plain_name: dict[str, str], modules: dict[str, nn.Module]
) -> str | None:
    """Return the layer that takes the place of an adapter's part, or None.

    Merging moves the work of an adapter's part, such as lora_B, into the adapted layer.
    """
    while name not in by_plain_name:
        name = parent_name(name)
    nearest = modules[by_plain_name[name]]
    is_a_layer = hasattr(nearest, "base_layer") or next(nearest.children(), None) is None
    return by_plain_name[name] if is_a_layer else None
