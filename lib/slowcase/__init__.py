"""Find out why GPU code is slow, and how fast it could be. docs/api.md lists the public names.

`profile` says where one program's time goes, and its `verify` checks and races remedies. `race` times several
functions fairly, and its `explain` names the cause of a gap. `read` takes other tools' results, `disassemble`
shows a kernel's machine code, and a `Lab` records all of these for a notebook, so that it replays with no
GPU.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from slowcase.assembly.view import disassemble
    from slowcase.explaining.finding import Finding
    from slowcase.lab.lab import Lab
    from slowcase.profiling.entry import profile
    from slowcase.profiling.result import Profile
    from slowcase.racing.race import race
    from slowcase.reading.formats import read
    from slowcase.remedies.remedy import Remedy
    from slowcase.results.result import Result

__version__ = "0.3.0"
__all__ = ["Finding", "Lab", "Profile", "Remedy", "Result", "disassemble", "profile", "race", "read"]
_HOMES = {
    "Finding": "explaining.finding",
    "Lab": "lab.lab",
    "Profile": "profiling.result",
    "Remedy": "remedies.remedy",
    "Result": "results.result",
    "disassemble": "assembly.view",
    "profile": "profiling.entry",
    "race": "racing.race",
    "read": "reading.formats",
}


def __getattr__(name: str) -> Any:
    # On demand, so that the command starts without torch and pandas.
    if name in _HOMES:
        return getattr(import_module(f"slowcase.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'slowcase' has no attribute {name!r}")
