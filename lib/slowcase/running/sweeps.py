"""Read a sweep file. YAML gives only its structure: each value is read as its parameter's type."""

import itertools
import math
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from slowcase.casebook import parameters
from slowcase.errors import UsageError, unknown
from slowcase.files import digest
from slowcase.model.measurements import describe

MAX_RUNS = 1000  # also the most that a Slurm array holds by default
MAX_BYTES = 256 << 10
MAX_VALUES = 100_000  # aliases can make a small file stand for many more
MAX_DEPTH = 20
SHAPES = "write a mapping from each name to its values, or a list of mappings"


def _at(node: Node, message: object) -> ValueError:
    """Return an error that names the node's line."""
    return ValueError(f"line {node.start_mark.line + 1}: {message}")


class _Reader:
    """A reader of one sweep's YAML nodes, which takes each parameter's type from its default."""

    def __init__(self, defaults: dict[str, Any]) -> None:
        self._defaults = defaults
        self._values_read = 0
        self._entries = cache(self._merged)

    def _merged(self, node: Node) -> dict[str, Node]:
        """Return a mapping's entries, with those that `<<` brings in."""
        if not isinstance(node, MappingNode):
            raise _at(node, f"a mapping such as `size: 4` should stand here; {SHAPES}")
        direct: dict[str, Node] = {}
        inherited: dict[str, Node] = {}
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                raise _at(key, "a name should stand here")
            if key.value in direct:
                raise _at(key, f"{key.value} is given twice")
            if key.tag.endswith(":merge"):
                for other in value.value if isinstance(value, SequenceNode) else [value]:
                    inherited = self._entries(other) | inherited
            else:
                direct[key.value] = value
        return inherited | direct

    def _value(self, name: str, node: Node, default: Any) -> Any:
        """Return the value that a node gives the parameter `name`, in the type of `default`."""
        self._values_read += 1
        if self._values_read > MAX_VALUES:
            raise ValueError(f"it holds more than {MAX_VALUES:,} values")
        if isinstance(node, ScalarNode):
            return self._scalar(name, node, default)
        if isinstance(node, SequenceNode) and isinstance(default, list | tuple | None):
            items = [self._value(name, item, parameters.item_default(default or [])) for item in node.value]
            return tuple(items) if isinstance(default, tuple) else items
        if isinstance(node, MappingNode) and isinstance(default, dict | None):
            known = default or {}
            key_default = parameters.item_default(list(known)) if known else ""
            entries = {
                parameters.convert(name, key, key_default): item for key, item in self._entries(node).items()
            }
            return {key: self._value(name, item, known.get(key)) for key, item in entries.items()}
        shape = "list" if isinstance(node, SequenceNode) else "mapping"
        raise _at(node, f"the parameter {name} takes a value like {default!r}, not a {shape}")

    @staticmethod
    def _scalar(name: str, node: ScalarNode, default: Any) -> Any:
        if not node.value and not node.style:
            raise _at(node, f"{name} has no value")
        if default is None and node.style:  # quoted, so it is text
            return node.value
        if default is None and node.tag.endswith(":null"):
            return None
        try:
            return parameters.convert(name, node.value, default)
        except UsageError as error:
            hint = " A list of values goes in brackets." if "," in node.value else ""
            raise _at(node, f"{error}{hint}") from None

    def _named(self, node: Node) -> dict[str, Node]:
        """Return a mapping's entries, whose keys must all be parameters."""
        entries = self._entries(node)
        for name, value in entries.items():
            if name not in self._defaults:
                raise _at(value, unknown("parameter", name, self._defaults))
        return entries

    def runs(self, root: Node) -> list[dict[str, Any]]:
        """Return each run's values. A list has a run for each item, and a mapping for each grid point."""
        if isinstance(root, SequenceNode):
            _check_size(len(root.value))
            return [
                {
                    name: self._value(name, node, self._defaults[name])
                    for name, node in self._named(run).items()
                }
                for run in root.value
            ]
        grid = {
            name: node.value if isinstance(node, SequenceNode) else [node]
            for name, node in self._named(root).items()
        }
        for name, nodes in grid.items():
            if not nodes:
                raise ValueError(f"{name} has no values")
        _check_size(math.prod(map(len, grid.values())))
        axes = [[self._value(name, node, self._defaults[name]) for node in grid[name]] for name in grid]
        return [dict(zip(grid, values, strict=True)) for values in itertools.product(*axes)]


def _check_size(runs: int) -> None:
    if not 0 < runs <= MAX_RUNS:
        raise ValueError(f"it has {runs:,} runs, and a sweep has from 1 to {MAX_RUNS:,}")


def _structure(path: Path) -> Node:
    """Return the root of the file's YAML, with no value converted yet."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 10} KiB")
    text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    # YAML refuses tabs and keeps no-break spaces, and editors and web pages supply both, and fences.
    lines = [line.replace("\xa0", " ").rstrip() for line in text.split("\n")]
    text = "\n".join("" if line.startswith("```") else line.expandtabs(2) for line in lines)
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    root: Node | None = yaml.compose(text, yaml.SafeLoader)
    if root is None:
        raise ValueError(f"it is empty; {SHAPES}")
    return root


def read(path: Path, defaults: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the values of each of the sweep's runs, in order. `defaults` are the notebook's parameters."""
    try:
        runs = _Reader(defaults).runs(_structure(path))
        seen = set()
        for run in runs:
            key = digest(run)
            if key in seen:
                raise ValueError(f"the run {describe(run)} is there twice")
            seen.add(key)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        problem = f"line {line}: {', '.join(filter(None, (error.context, error.problem)))}"
    except UnicodeDecodeError:
        problem = "it is not text in UTF-8 or UTF-16"
    except RecursionError:
        problem = "an alias contains itself"
    except OSError as error:
        problem = str(error.strerror)
    except (ValueError, yaml.YAMLError) as error:
        problem = str(error).splitlines()[0]
    else:
        return runs
    raise UsageError(f"Cannot use the sweep {path}: {problem.removesuffix('.')}.")
