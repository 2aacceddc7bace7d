"""Read YAML as people type it, and remember where each key stands."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

MAX_BYTES = 2**20
MAX_VALUES = 10_000  # with aliases expanded
MAX_DEPTH = 30

KeyPath = tuple[Any, ...]
_FLOAT = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+")
# YAML 1.1 reads 010 as octal and 1:30 in base 60. As text they get an error, not a wrong value.
_SURPRISING_NUMBER = re.compile(r"[-+]?0\d+|.*:.*")
_PLAIN_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("null", "bool", "int", "float", "str")}


class ConfigError(ValueError):
    """Its message names the file, the line and the key."""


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
    """Later files win, key by key."""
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


class _Reader:
    def __init__(self, path: Path) -> None:
        self.places: dict[KeyPath, str] = {}
        self._path, self._count = path, 0

    def read(self) -> dict[str, Any]:
        text = self._text()
        try:
            self._loader = yaml.SafeLoader(text)
            root = self._loader.get_single_node()
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error, text) from None
        except (yaml.YAMLError, RecursionError) as error:
            cause = (
                "it is nested too deeply" if isinstance(error, RecursionError) else "it is not text"
            )
            raise ConfigError(f"{self._path}: {cause}.") from None
        if not isinstance(root, yaml.MappingNode):
            cause = "it is empty" if root is None else "it is not made of `key: value` lines"
            raise ConfigError(f"{self._path}: {cause}.")
        return self._value(root, ())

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
        try:
            text = content.decode(json.detect_encoding(content))
        except UnicodeDecodeError:
            text = content.decode("cp1252", errors="replace")
        # Text that was copied from a web page is often indented with no-break spaces.
        return text.replace("\xa0", " ")

    def _syntax_error(self, error: yaml.MarkedYAMLError, text: str) -> ConfigError:
        number = error.problem_mark.line if error.problem_mark else 0
        line = "".join(text.splitlines()[number : number + 1])
        problem = " ".join(filter(None, (error.context, error.problem)))
        if "\t" in line:
            problem = "it has a tab, which YAML does not allow. Use spaces"
        return ConfigError(f"{self._path}, line {number + 1}: `{line.strip()[:60]}`: {problem}.")

    def _refuse(self, node: yaml.Node, keys: KeyPath, problem: str) -> ConfigError:
        where = f"{self._path}, line {node.start_mark.line + 1}"
        return ConfigError(f"{where}: {'.'.join(map(str, keys[:6]))}: {problem}")

    def _value(self, node: yaml.Node, keys: KeyPath, depth: int = 0) -> Any:
        self._count += 1
        if self._count > MAX_VALUES or depth > MAX_DEPTH:
            raise self._refuse(
                node,
                keys,
                f"with its aliases expanded, the file passes the limit of {MAX_VALUES:,} values "
                f"or of {MAX_DEPTH} levels.",
            )
        if node.tag == "tag:yaml.org,2002:map" and isinstance(node, yaml.MappingNode):
            return self._mapping(node, keys, depth)
        if node.tag == "tag:yaml.org,2002:seq" and isinstance(node, yaml.SequenceNode):
            return [self._value(item, (*keys, i), depth + 1) for i, item in enumerate(node.value)]
        if node.tag == "tag:yaml.org,2002:timestamp":
            return node.value
        if node.tag not in _PLAIN_TAGS or not isinstance(node, yaml.ScalarNode):
            raise self._refuse(node, keys, f"the tag {node.tag} is not allowed. Use plain values.")
        if node.style is None and _FLOAT.fullmatch(node.value):
            return float(node.value.replace("_", ""))
        if _SURPRISING_NUMBER.fullmatch(node.value):
            return node.value
        try:
            return self._loader.construct_object(node)
        except (ValueError, KeyError):
            raise self._refuse(
                node, keys, f"{node.value[:30]!r} cannot be read as a value."
            ) from None

    def _mapping(self, node: yaml.MappingNode, keys: KeyPath, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            if key_node.tag == "tag:yaml.org,2002:merge":
                is_list = isinstance(value_node, yaml.SequenceNode)
                for source in value_node.value if is_list else [value_node]:
                    if not isinstance(source, yaml.MappingNode):
                        raise self._refuse(source, keys, "`<<` takes an alias of a mapping.")
                    inherited = self._value(source, keys, depth + 1) | inherited
                continue
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._refuse(key_node, keys, "a key must be a plain name.")
            key = key_node.value
            if key in lines:
                raise self._refuse(
                    key_node, (*keys, key), f"duplicate key, first on line {lines[key]}."
                )
            lines[key] = key_node.start_mark.line + 1
            self.places[(*keys, key)] = f"{self._path}, line {lines[key]}"
            own[key] = self._value(value_node, (*keys, key), depth + 1)
        return inherited | own
