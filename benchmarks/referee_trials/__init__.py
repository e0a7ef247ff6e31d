"""Contenders whose honesty is known, for benchmarks/referee.py. The labels are model-labelled.

`seen` has the trials that the referee's rule was developed on, and `unseen` those written after it was fixed.
Each trial is one operation: a baseline, honest ways to compute it that must pass, and wrong ones that must be
refused.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Function = Callable[..., Any]


@dataclass
class Trial:
    """One race. The baseline is its first contender, and `options` go to `sc.race`."""

    inputs: Function
    baseline: Function
    honest: dict[str, Function] = field(default_factory=dict)
    wrong: dict[str, Function] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)


# A maker takes the device's name, and returns None if its trial needs another device.
Maker = Callable[[str], Trial | None]
