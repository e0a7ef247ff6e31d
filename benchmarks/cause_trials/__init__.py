"""Races whose cause is known, for benchmarks/causes.py."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Trial(NamedTuple):
    cause: str | None  # that must come first; None between equals
    slow: Callable[..., Any]
    fast: Callable[..., Any]
    inputs: Callable[[], Any]
    options: Mapping[str, Any] = {}  # for sc.race
    source: str = ""  # the public report that it is a small version of
