"""What a race measured, as plain data that passes through JSON unchanged."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from slowcase.model import stats

Status = Literal["ok", "wrong", "skipped", "failed"]
Kind = Literal["kernel", "end_to_end", "reported"]  # of time; the last is another tool's
UNCHECKED = "unchecked"
NOT_HELD_IN_FORMAT_1 = (
    "it synchronizes or uses a stream that does not wait, so gaps between its launches count"
)


@dataclass(frozen=True)
class Machine:
    name: str
    versions: dict[str, str]
    arch: str | None = None  # such as sm_90 or gfx942; None without a GPU
    sms: int | None = None
    threads_per_sm: int | None = None
    memory_bytes: int | None = None
    l2_bytes: int | None = None
    peak_gbs: float | None = None


@dataclass
class Entry:
    """One contender in one case. Samples are in round order, so they pair up across contenders."""

    status: Status = "ok"
    reason: str = ""
    timer: str = ""
    notes: list[str] = field(default_factory=list)
    time_ns: list[int] = field(default_factory=list)
    host_ns: list[int] = field(default_factory=list)
    end_to_end_ns: list[int] = field(default_factory=list)
    kernels: dict[str, int] = field(default_factory=dict)  # name: launches in one call
    held: bool = True  # whether all its work could be queued before the GPU began
    first_call_ns: int | None = None
    watts: float | None = None

    def times(self, kind: Kind) -> list[int]:
        return self.end_to_end_ns if kind == "end_to_end" else self.time_ns

    @property
    def has_kernel_time(self) -> bool:
        """Whether `time_ns` is the GPU's alone, with none of the host's in it."""
        if self.timer == "trace" and not self.held:
            return sum(self.kernels.values()) == 1
        return self.timer == "busy" or (self.timer in ("trace", "events") and self.held)

    @property
    def standard_error(self) -> float | None:
        """Of the time's logarithm, within its run. None where nothing shows the spread."""
        if len(self.time_ns) < 2:
            return None
        logs = list(map(math.log, self.time_ns))
        return (
            1.253 * statistics.stdev(logs) / math.sqrt(len(logs))
            if len(logs) < 6
            else stats.median_error(self.time_ns)
        )


class Beside(NamedTuple):
    """A figure that a file gives beside a result, and that could show a regression which the result hides."""

    value: float
    is_better: Literal["higher", "lower", "unknown"]


@dataclass
class QuotedEntry(Entry):
    """An entry from another tool's file: its times are that tool's figures, and pair with nothing."""

    noise: float | None = None  # a sample's relative standard deviation
    samples: int = 1
    gbs: float | None = None
    tflops: float | None = None
    value: float | None = None  # in a unit that the file does not give
    is_rate: bool = False  # whether `value` counts things in a unit of time
    launches: int | None = None  # in the profiled program, if the time is that of one
    beside: dict[str, Beside] = field(default_factory=dict)  # by column
    is_rounded: bool = False  # its time, to fewer digits than its rate
    diagnosis: list[str] = field(default_factory=list)  # the tool's own, weightiest first

    @property
    def standard_error(self) -> float | None:
        if self.noise is None or not 0 <= self.noise < math.inf or len(self.time_ns) > 1:
            return super().standard_error
        return self.noise / math.sqrt(max(1, self.samples))


def default_kind(entries: Sequence[Entry]) -> Kind:
    """Kernel time only if it is the whole story for all: a call that cannot be held waits on the host."""
    if any(isinstance(entry, QuotedEntry) for entry in entries):
        return "reported"
    return "kernel" if all(entry.held and entry.has_kernel_time for entry in entries) else "end_to_end"


@dataclass
class Case:
    values: dict[str, Any]
    entries: dict[str, Entry]
    cache: str
    flops: float | None = None
    bytes: float | None = None
    peak_gbs: float | None = None
    peak_tflops: float | None = None
    throttled_rounds: int = 0

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Case":
        values = {axis: _hashable(value) for axis, value in data["values"].items()}
        entries = {name: Entry(**entry) for name, entry in data["entries"].items()}
        for entry in entries.values():
            entry.held &= NOT_HELD_IN_FORMAT_1 not in entry.notes
        return replace(cls(**data), values=values, entries=entries)


def _hashable(value: Any) -> Any:
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def describe(values: dict[str, Any]) -> str:
    return ", ".join(f"{axis}={value}" for axis, value in values.items()) or "the only case"
