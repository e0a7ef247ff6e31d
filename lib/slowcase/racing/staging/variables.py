"""Python's own state: variables, attributes and the items of containers, remembered and put back."""

from collections import deque
from collections.abc import Callable, Collection, MutableMapping
from contextlib import suppress
from dataclasses import dataclass, field
from types import CellType
from typing import Any

import numpy as np

from slowcase.racing.staging import arrays

Values = dict[Any, Any]
NUMBERS = (int, float, complex, np.number)
MISSING = object()


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, (*NUMBERS, str)) and bool(old == new))


@dataclass
class Holder:
    """Something that holds values under keys, with the values that it held when this was made."""

    label: Callable[[Any], str]  # names the value under a key
    read: Callable[[], Values]
    write: Callable[[Values], None] | None  # None if it cannot safely be put back
    may_grow: bool = False  # then what was only added to it stays, since it is a log or a cache
    original: Values = field(init=False)

    def __post_init__(self) -> None:
        self.original = self.read()

    def changes(self, since: Values) -> list[str]:
        """Name the values that differ now from those."""
        now = self.read()
        keys = [key for key in since | now if not _is_same(since.get(key, MISSING), now.get(key, MISSING))]
        return list(dict.fromkeys(map(self.label, keys)))

    def restore(self) -> None:
        """Put the original values back."""
        if not self.write or not self.changes(self.original):
            return
        now = self.read()
        has_only_grown = all(_is_same(value, now.get(key, MISSING)) for key, value in self.original.items())
        if not (has_only_grown and self.may_grow):
            self.write(self.original)

    def restore_arrays(self) -> None:
        """Put back only the arrays that others have taken the place of, such as a model's hidden state."""
        now = self.read()
        originals = {
            key: value for key, value in self.original.items() if key in now and now[key] is not value
        }
        replaced = {key: value for key, value in originals.items() if arrays.is_array(value)}
        if replaced and self.write:
            self.write(now | replaced)


def _assign(target: MutableMapping[Any, Any], keys: Collection[Any], values: Values) -> None:
    for key in [key for key in keys if key in target and key not in values]:
        del target[key]
    for key, value in values.items():
        target[key] = value


def of_globals(variables: dict[str, Any], names: Collection[str]) -> Holder:
    """Hold these of a module's global variables."""
    return Holder(
        str,
        lambda: {name: variables[name] for name in names if name in variables},
        lambda values: _assign(variables, names, values),
    )


def of_cell(name: str, cell: CellType) -> Holder:
    """Hold a variable of an enclosing function."""

    def read() -> Values:
        with suppress(ValueError):  # not assigned yet
            return {name: cell.cell_contents}
        return {}

    return Holder(str, read, lambda values: setattr(cell, "cell_contents", values.get(name)))


def of_attributes(name: str, owner: object) -> Holder:
    """Hold all that is in an object's __dict__."""
    attributes = vars(owner)
    return Holder(
        lambda key: f"{name}.{key}",
        attributes.copy,
        lambda values: _assign(attributes, list(attributes), values),
    )


def of_named_attributes(name: str, owner: object, keys: Collection[str]) -> Holder:
    """Hold the attributes of a class, or an object's slots."""

    def write(values: Values) -> None:
        for key, value in values.items():
            if getattr(owner, key, MISSING) is not value:
                setattr(owner, key, value)

    def read() -> Values:
        return {key: getattr(owner, key) for key in keys if hasattr(owner, key)}

    return Holder(lambda key: f"{name}.{key}", read, write)


def of_counters(owner: object) -> Holder:
    """Watch the numbers in a library's object. They are not put back, since the rest of it would not be."""

    attributes = vars(owner)
    keys = [key for key, value in attributes.copy().items() if type(value) in (int, float)]

    def read() -> Values:
        return {key: attributes.get(key) for key in keys}

    return Holder(lambda key: f"{type(owner).__name__}.{key}", read, None)


def of_container(
    name: str, container: dict[Any, Any] | list[Any] | deque[Any] | set[Any], may_grow: bool
) -> Holder:
    """Hold a container's items."""

    def read() -> Values:
        if isinstance(container, dict):
            return dict(container)
        return dict.fromkeys(container) if isinstance(container, set) else dict(enumerate(container.copy()))

    def write(values: Values) -> None:
        if isinstance(container, dict):
            _assign(container, list(container), values)
            return
        container.clear()
        if isinstance(container, set):
            container.update(values)
        else:
            container.extend(values.values())

    return Holder(lambda _: name, read, write, may_grow)
