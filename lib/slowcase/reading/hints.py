"""What the user says of a file that does not say it itself."""

from collections.abc import Sequence
from dataclasses import dataclass

from slowcase.errors import unknown
from slowcase.reading import tables
from slowcase.reading.formulas import Formula
from slowcase.reading.units import UNITS, Unit

USUAL_UNITS = ("TFLOPS", "GFLOPS", "GB/s", "GiB/s", "TB/s", "s", "ms", "us", "ns")


@dataclass(frozen=True)
class Hints:
    """The options of `formats.read`, parsed. Each is None unless the user gave it."""

    unit: Unit | None = None
    flops: Formula | None = None
    bytes: Formula | None = None
    axes: list[str] | None = None
    contenders: list[str] | None = None
    counter: str | None = None
    decimal: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise unknown("decimal mark", str(self.decimal), ("'.'", "','"))

    def unused(self, *used: str) -> list[str]:
        """Return a note that names the options that were given and are not among `used`, if there are any."""
        given = [name for name, value in vars(self).items() if value is not None]
        names = [f"--{name}" for name in given if name not in (*used, "decimal")]
        return [f"This format has no use for {' or '.join(names)}."] if names else []


def unit_named(name: str | None) -> Unit | None:
    """Return the unit that the user has named, if any. Raise a UsageError for an unknown one."""
    if not name:
        return None
    name = name.strip().lower()
    if name not in UNITS:
        raise unknown("unit", name, USUAL_UNITS)
    return UNITS[name]


def listed(names: str | Sequence[str] | None) -> list[str] | None:
    """Return the names as a list. A single string is read as a row of CSV."""
    if names is None:
        return None
    return tables.split(names, ",") if isinstance(names, str) else list(names)
