"""The sections of a config, and what each may hold."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ampcourse._names import did_you_mean
from ampcourse.precision.opt_levels import parse_level
from ampcourse.precision.policy import parse_dtype, parse_loss_scale
from ampcourse.training.yaml_reader import ConfigError, Document, KeyPath

FORMAT = 1
SECTIONS = (
    "data_params",
    "stage_params",
    "criterion_params",
    "optimizer_params",
    "scheduler_params",
)


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"it should be a number, not {str(value).lower()}.")
    return value


def _checked_by(parse: Any) -> BeforeValidator:
    return BeforeValidator(lambda value: None if value is None else parse(value))


Whole = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0, lt=2**31)]
Count = Annotated[Whole, Field(ge=1)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=(), coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_is_fine(cls, values: Any) -> Any:
        return {} if values is None else values


class TopLevel(_Section):
    format_version: Count = FORMAT
    model_params: dict[str, Any]
    args: Any = None
    distributed_params: Any = None
    stages: dict[str, Any]


class Args(_Section):
    """The defaults of the command's flags."""

    seed: Whole = 42
    logdir: str | None = None
    expdir: str | None = None
    resume: str | None = None
    verbose: bool = False
    distributed: bool = False
    amp: bool = False
    apex: bool = False


class DistributedParams(_Section):
    opt_level: Annotated[str | None, _checked_by(parse_level)] = None
    keep_batchnorm_fp32: bool | None = None
    master_weights: bool | None = None
    loss_scale: Annotated[Any, _checked_by(parse_loss_scale)] = None
    dtype: Annotated[Any, _checked_by(parse_dtype)] = None
    world_size: Count | None = None
    gradient_compression: Annotated[Any, _checked_by(parse_dtype)] = None
    find_unused_parameters: bool = False


class StageParams(_Section):
    num_epochs: Count = 1
    valid_loader: str = "valid"
    main_metric: str = "loss"
    metrics: dict[str, str] = {}
    scheduler_step: Literal["epoch", "update"] = "epoch"
    minimize_metric: bool | None = None
    load_best_on_end: bool = False
    max_grad_norm: Annotated[float, BeforeValidator(_not_a_flag), Field(gt=0)] | None = None
    accumulation_steps: Count = 1
    guard: bool = False


class LoaderParams(_Section):
    """The loader's keys in data_params. The other keys go to the data set's function."""

    batch_size: Count = 1
    num_workers: Whole = 0
    shuffle: bool = True
    drop_last: bool = False


S = TypeVar("S", bound=_Section)


@dataclass(frozen=True)
class Block:
    """Keys and values from the config. A stage's may come from several places, the last winning."""

    document: Document
    values: dict[str, Any]
    homes: tuple[KeyPath, ...]

    def error(self, key: str | None, problem: str) -> ConfigError:
        paths = [(*home, key) for home in reversed(self.homes)] if key else []
        paths += reversed(self.homes)
        return self.document.error(
            next((p for p in paths if p in self.document.places), paths[0]), problem
        )

    @contextmanager
    def blamed(self, key: str | None = None) -> Iterator[None]:
        """Report any exception inside the block as a fault of this place in the file."""
        try:
            yield
        except ConfigError:
            raise
        except Exception as error:
            raise self.error(key, str(error) or type(error).__name__) from error

    def only(self, keys: Any) -> "Block":
        return Block(self.document, {k: v for k, v in self.values.items() if k in keys}, self.homes)

    def parsed(self, section: type[S]) -> S:
        try:
            return section.model_validate(self.values)
        except ValidationError as error:
            # A misspelt key is also a missing one. The first says more.
            problem = min(error.errors(), key=lambda p: p["type"] != "extra_forbidden")
            key = str(problem["loc"][0])
            raise self.error(
                key, _in_plain_words(problem, key, list(section.model_fields))
            ) from None


def _in_plain_words(problem: Any, key: str, keys: list[str]) -> str:
    if problem["type"] == "extra_forbidden":
        return unknown_key(key, keys)
    if problem["type"] == "missing":
        return "this key is required."
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    return f"{problem['msg'].replace('Input should', 'it should')}, not {problem['input']!r}."


def unknown_key(key: str, keys: list[str]) -> str:
    return f"unknown key.{did_you_mean(key, keys)} The keys here are: {', '.join(keys)}."


def block_at(document: Document, *homes: KeyPath) -> Block:
    values: dict[str, Any] = {}
    for home in homes:
        found: Any = document.values
        for key in home:
            found = (found or {}).get(key)
        if not isinstance(found, dict | None):
            raise document.error(
                home, f"it should hold indented `key: value` lines, not {found!r}."
            )
        values |= found or {}
    return Block(document, values, homes)


def stage_blocks(document: Document) -> dict[str, dict[str, Block]]:
    """Return each stage's sections, merged over the defaults."""
    stages = block_at(document, ("stages",))
    names = [name for name in stages.values if name not in SECTIONS]
    for name in names:
        # Any other key is a stage, so a misspelt section would pass for one.
        if name.endswith("params") or get_close_matches(name.lower(), SECTIONS, cutoff=0.8):
            raise stages.error(name, unknown_key(name, list(SECTIONS)))
        stage = block_at(document, ("stages", name))
        for key in stage.values.keys() - set(SECTIONS):
            raise stage.error(key, unknown_key(key, list(SECTIONS)))
    return {
        name: {s: block_at(document, ("stages", s), ("stages", name, s)) for s in SECTIONS}
        for name in names or ["train"]
    }
