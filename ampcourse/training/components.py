"""Find the class or function that a config names, and check its arguments."""

import inspect
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from pydantic import ConfigDict, TypeAdapter, ValidationError
from torch import nn

from ampcourse._names import did_you_mean
from ampcourse.training.config import Block, unknown_key


@dataclass(frozen=True)
class Kind:
    """A kind of component in a config, such as a model or an optimizer.

    `key` names the component in its section. We supply its first `given` arguments.
    """

    key: str
    modules: tuple[str, ...]
    base: type
    given: int = 0


MODEL = Kind("model", ("ampcourse.models", "torch.nn", "torchvision.models"), nn.Module)
CRITERION = Kind("criterion", ("torch.nn",), nn.Module)
OPTIMIZER = Kind("optimizer", ("torch.optim",), torch.optim.Optimizer, given=1)
SCHEDULER = Kind(
    "scheduler", ("torch.optim.lr_scheduler",), torch.optim.lr_scheduler.LRScheduler, given=1
)
METRIC = Kind("metric", ("torch.nn.functional",), object)
DATASET = Kind("dataset", ("ampcourse.data",), object)


@dataclass(frozen=True)
class Component:
    block: Block
    kind: Kind
    factory: Callable[..., Any]
    arguments: dict[str, Any]

    def build(self, *given: Any) -> Any:
        with self.block.blamed(self.kind.key):
            built = self.factory(*given, **self.arguments)
            if not isinstance(built, self.kind.base):
                raise TypeError(
                    f"it gave a {type(built).__name__}, not a {self.kind.base.__name__}."
                )
        return built


def component(block: Block, kind: Kind, other_keys: tuple[str, ...] = ()) -> Component:
    """Find the component that a section names, with its arguments.

    `other_keys` belong to the section, and are not arguments of the component.
    """
    name = block.values.get(kind.key)
    arguments = {k: v for k, v in block.values.items() if k not in (kind.key, *other_keys)}
    if name is None:
        for key in arguments:
            if near := did_you_mean(key, [kind.key]):
                raise block.error(key, f"unknown key.{near}")
        raise block.error(None, f'the key "{kind.key}" is required.')
    with block.blamed(kind.key):
        factory = resolve(name, kind)

    listed = list(inspect.signature(factory).parameters.values())[kind.given :]
    parameters = {p.name: p for p in listed if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    for key, value in arguments.items():
        if key in parameters:
            with block.blamed(key):
                arguments[key] = _converted(value, _type_of(factory, parameters[key]))
        elif not any(p.kind is p.VAR_KEYWORD for p in listed):
            raise block.error(key, unknown_key(key, [*other_keys, *parameters]))
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in arguments:
            raise block.error(kind.key, f'{name} needs the key "{key}".')
    return Component(block, kind, factory, arguments)


def resolve(name: Any, kind: Kind) -> Callable[..., Any]:
    if not isinstance(name, str):
        raise TypeError(f"it should be a name, not {name!r}.")
    module_name, _, attribute = name.replace(":", ".").rpartition(".")
    if module_name:
        try:
            module = import_module(module_name)
        except ImportError as error:
            raise ImportError(f"{error}. Give the folder that has it as --expdir.") from error
        members = {n: value for n, value in vars(module).items() if callable(value)}
        if attribute not in members:
            raise LookupError(
                f'{module_name} has no "{attribute}".{did_you_mean(attribute, members)}'
            )
        return members[attribute]
    known: dict[str, Callable[..., Any]] = {}
    for members in _built_in(kind):
        known = members | known
        if name in known:
            return known[name]
    raise LookupError(
        f'there is no {kind.key} "{name}".{did_you_mean(name, known)} Use a name from '
        f"{', '.join(kind.modules)}, or an import path such as my_module.My{kind.key.capitalize()}."
    )


def _built_in(kind: Kind) -> Iterator[dict[str, Callable[..., Any]]]:
    """Yield the known components one module at a time, since torchvision is slow to import."""
    for module_name in kind.modules:
        if not find_spec(module_name.partition(".")[0]):
            continue
        module = import_module(module_name)
        if kind is DATASET:
            yield {"mnist": module.mnist}
        elif kind is METRIC:
            yield {n: f for n, f in vars(module).items() if n.endswith("_loss") and callable(f)}
        elif module_name == "torchvision.models":
            yield {name: module.get_model_builder(name) for name in module.list_models(module)}
        else:
            classes = inspect.getmembers(module, inspect.isclass)
            wanted = "Loss" if kind is CRITERION else ""
            yield {n: c for n, c in classes if issubclass(c, kind.base) and wanted in n}


def _type_of(factory: Any, parameter: inspect.Parameter) -> Any:
    with suppress(
        Exception
    ):  # An annotation may name something that exists only for type checkers.
        hints = typing.get_type_hints(factory.__init__ if inspect.isclass(factory) else factory)
        if parameter.name in hints:
            return hints[parameter.name]
    return {bool: bool, int: int | float, float: float}.get(type(parameter.default), Any)


def _converted(value: Any, hint: Any) -> Any:
    options = typing.get_args(hint) or (hint,)
    if isinstance(value, list) and torch.Tensor in options and float not in options:
        return torch.tensor(value, dtype=torch.float32)
    if isinstance(value, bool) and bool not in options and {int, float} & set(options):
        raise TypeError(f"it should be a number, not {str(value).lower()}.")
    try:
        adapter: Any = TypeAdapter(hint, config=ConfigDict(arbitrary_types_allowed=True))
    except Exception:
        return value  # Nothing that a config could spell. The component will judge it.
    try:
        result = adapter.validate_python(value)
        if isinstance(result, Iterator):  # An Iterable is checked only as it is read.
            result = list(result)
    except ValidationError as error:
        if str in options or (isinstance(value, str) and "Weights" in str(hint)):
            return value  # torchvision takes the name of its weights too.
        expected = error.errors()[0]["msg"].replace("Input should", "it should").partition(",")[0]
        raise TypeError(f"{expected}, not {value!r}.") from None
    return result
