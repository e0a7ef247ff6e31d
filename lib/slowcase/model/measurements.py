"""What a race measured."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta

from slowcase.model import stats

Status = Literal["ok", "wrong", "skipped", "failed"]
Kind = Literal["kernel", "end_to_end", "reported"]  # of time; the last is another tool's
Count = Annotated[int, Meta(ge=0)]
Amount = Annotated[float, Meta(ge=0)]
UNCHECKED = "unchecked"
BUSY_CARD = "other processes were using the GPU, so the times may be off"
FEW_SAMPLES = 6  # with fewer, a median has no 95% interval of its own
MEDIAN_OVER_MEAN_ERROR = 1.253  # for normal noise


@dataclass(frozen=True)
class Machine:
    """A GPU or a CPU, and the versions of the libraries that ran on it."""

    name: str
    versions: dict[str, str]
    arch: str | None = None  # such as sm_90 or gfx942; None without a GPU
    sms: Count | None = None
    threads_per_sm: Count | None = None
    memory_bytes: Count | None = None
    l2_bytes: Count | None = None
    peak_gbs: Amount | None = None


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
    first_call_ns: Count | None = None
    watts: Amount | None = None
    is_checked: bool = True
    card_was_busy: bool = False  # with other processes' work

    @property
    def remarks(self) -> list[str]:
        """Its notes, and what its flags mean in words."""
        flags = {UNCHECKED: not self.is_checked, BUSY_CARD: self.card_was_busy}
        return [*self.notes, *(words for words, is_set in flags.items() if is_set)]

    def times(self, kind: Kind) -> list[int]:
        """Return its samples of that kind of time."""
        return self.end_to_end_ns if kind == "end_to_end" else self.time_ns

    @property
    def has_kernel_time(self) -> bool:
        """Whether `time_ns` is the GPU's alone, with none of the host's in it."""
        if self.timer == "trace" and not self.held:
            return sum(self.kernels.values()) == 1
        return self.timer == "busy" or (self.timer in ("trace", "events") and self.held)

    @property
    def standard_error(self) -> float | None:
        """The standard error of the time's logarithm, within its run. None if nothing shows the spread."""
        if len(self.time_ns) < 2:
            return None
        if len(self.time_ns) >= FEW_SAMPLES:
            return stats.median_error(self.time_ns)
        logs = list(map(math.log, self.time_ns))
        return MEDIAN_OVER_MEAN_ERROR * statistics.stdev(logs) / math.sqrt(len(logs))


class Beside(NamedTuple):
    """A figure that a file gives beside a result, and that could show a regression which the result hides."""

    value: float
    is_better: Literal["higher", "lower", "unknown"]
    is_decisive: bool = True  # or else a change for the worse only leaves the outcome unsettled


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
    is_zero: bool = False  # and so skipped, though it may be a time too short to show
    is_rounded: bool = False  # its time, to fewer digits than its rate
    diagnosis: list[str] = field(default_factory=list)  # the tool's own, weightiest first

    @property
    def standard_error(self) -> float | None:
        if self.noise is None or not 0 <= self.noise < math.inf or len(self.time_ns) > 1:
            return super().standard_error
        return self.noise / math.sqrt(max(1, self.samples))


def default_kind(entries: Sequence[Entry]) -> Kind:
    """Return "kernel" only if that is the whole story: a call that cannot be held waits on the host."""
    if any(isinstance(entry, QuotedEntry) for entry in entries):
        return "reported"
    return "kernel" if all(entry.held and entry.has_kernel_time for entry in entries) else "end_to_end"


@dataclass
class Case:
    """One set of values of a race's axes, with its declared work and an entry for each contender."""

    values: dict[str, Any]
    entries: dict[str, Entry]
    cache: str
    flops: int | float | None = None
    bytes: int | float | None = None
    peak_gbs: Amount | None = None
    peak_tflops: Amount | None = None
    throttled_rounds: int = 0


def describe(values: dict[str, Any]) -> str:
    """Return a case's values as a sentence or a label gives them."""
    return ", ".join(f"{axis}={value}" for axis, value in values.items()) or "the only case"
