"""Races whose cause is known, for benchmarks/causes.py.

`planted` has the five investigations, faults that we planted, and races between equals. `known` has small
versions of the public reports that the rules were written for, and more planted faults. `public_kernels` and
`public_libraries` have small versions of other public reports.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Trial(NamedTuple):
    """A race of a slow function against a fast one, with the cause of the gap."""

    cause: str | None  # that must come first; None between equals
    slow: Callable[..., Any]
    fast: Callable[..., Any]
    inputs: Callable[[], Any]
    options: Mapping[str, Any] = {}  # for sc.race
    source: str = ""  # the public report that it is a small version of
