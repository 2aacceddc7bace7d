"""Read YAML as people type it, and remember where each key stands."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError, RoundTripConstructor
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.scalarbool import ScalarBoolean

from ampcourse._files import text_of

MAX_BYTES = 2**20
MAX_VALUES = 10_000  # with aliases expanded
MAX_DEPTH = 30

KeyPath = tuple[Any, ...]
# ruamel.yaml follows YAML 1.2, where these are text. Configs mean them as YAML 1.1 did.
_TRUTH_VALUES = {"yes": True, "on": True, "no": False, "off": False}


class ConfigError(ValueError):
    """Raised for a fault in a config. The message names the file, the line and the key."""


@dataclass
class Document:
    """The values of one or several files, merged."""

    files: list[Path]
    values: dict[str, Any] = field(default_factory=dict)
    places: dict[KeyPath, str] = field(default_factory=dict)

    def error(self, keys: KeyPath, problem: str) -> ConfigError:
        known = (keys[:n] for n in range(len(keys), 0, -1) if keys[:n] in self.places)
        place = self.places.get(next(known, ()), ", ".join(map(str, self.files)))
        return ConfigError(": ".join(filter(None, (place, ".".join(map(str, keys)), problem))))


def read_documents(paths: list[Path]) -> Document:
    """Read and merge config files. Later files win, key by key."""
    document = Document(paths)
    for path in paths:
        reader = _Reader(path)
        document.values = merged(document.values, reader.read())
        document.places |= reader.places
    return document


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in changes.items():
        if isinstance(base.get(key), dict) and isinstance(value, dict):
            value = merged(base[key], value)
        result[key] = value
    return result


class _Constructor(RoundTripConstructor):
    """Builds YAML values, but leaves a date or 007 as text, as a folder's name must be."""

    def construct_yaml_int(self, node: Any) -> Any:
        is_padded = node.value.lstrip("+-").isdigit() and node.value.lstrip("+-")[0] == "0"
        return node.value if is_padded and len(node.value) > 1 else super().construct_yaml_int(node)


_Constructor.add_constructor("tag:yaml.org,2002:int", _Constructor.construct_yaml_int)
_Constructor.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


class _Reader:
    def __init__(self, path: Path) -> None:
        self.places: dict[KeyPath, str] = {}
        self._path, self._count = path, 0

    def read(self) -> dict[str, Any]:
        text, yaml = self._text(), YAML()
        yaml.Constructor, yaml.preserve_quotes = _Constructor, True
        try:
            root = yaml.load(text)
        except MarkedYAMLError as error:
            raise self._syntax_error(error, text) from None
        except RecursionError:
            raise ConfigError(f"{self._path}: it is nested too deeply.") from None
        except (YAMLError, ValueError, KeyError) as error:
            cause = "it is not text" if isinstance(error, YAMLError) else f"a bad value: {error}"
            raise ConfigError(f"{self._path}: {cause}.") from None
        if not isinstance(root, dict):
            cause = "it is empty" if root is None else "it is not made of `key: value` lines"
            raise ConfigError(f"{self._path}: {cause}.")
        return self._plain(root, ())

    def _text(self) -> str:
        try:
            with self._path.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"{self._path}: {error.strerror}.") from None
        if len(content) > MAX_BYTES:
            raise ConfigError(
                f"{self._path}: it is larger than the limit of {MAX_BYTES // 2**20} MB."
            )
        # Text that was copied from a web page is often indented with no-break spaces.
        return text_of(content).replace("\xa0", " ")

    def _syntax_error(self, error: MarkedYAMLError, text: str) -> ConfigError:
        number = error.problem_mark.line if error.problem_mark else 0
        line = "".join(text.splitlines()[number : number + 1])
        problem = " ".join(filter(None, (error.context, error.problem)))
        if isinstance(error, DuplicateKeyError):
            problem = "duplicate key"
        elif "\t" in line:
            problem = "it has a tab, which YAML does not allow. Use spaces"
        return ConfigError(f"{self._path}, line {number + 1}: `{line.strip()[:60]}`: {problem}.")

    def _plain(self, value: Any, keys: KeyPath) -> Any:
        """Turn ruamel.yaml's types into Python's own, and note the line of each key."""
        self._count += 1
        if self._count > MAX_VALUES or len(keys) > MAX_DEPTH:
            raise self._refuse(
                keys,
                f"with its aliases expanded, the file passes the limit of {MAX_VALUES:,} values "
                f"or of {MAX_DEPTH} levels.",
            )
        if tag := getattr(getattr(value, "tag", None), "value", None):
            raise self._refuse(keys, f"the tag {tag} is not allowed. Use plain values.")
        if isinstance(value, dict):
            for key, (line, *_) in (value.lc.data or {}).items():  # type: ignore[attr-defined]
                self.places[(*keys, str(key))] = f"{self._path}, line {line + 1}"
            return {str(key): self._plain(value[key], (*keys, str(key))) for key in value}
        if isinstance(value, list):
            return [self._plain(item, (*keys, index)) for index, item in enumerate(value)]
        if type(value) is str:  # What was in quotes has a class of its own.
            return _TRUTH_VALUES.get(value.lower(), value)
        if isinstance(value, bool | ScalarBoolean):
            return bool(value)
        for kind in (int, float, str):
            if isinstance(value, kind):
                return kind(value)
        if value is not None:
            raise self._refuse(keys, "this is not allowed. Use plain values.")
        return None

    def _refuse(self, keys: KeyPath, problem: str) -> ConfigError:
        return Document([self._path], places=self.places).error(keys[:6], problem)
