"""What `explain`, `verify` and `versus` gather. results/ and remedies/ judge and show it."""

from dataclasses import dataclass, field

from slowcase.model.measurements import Entry, Machine, Status
from slowcase.model.step import Step

# The parts of a command's run that are timed.
WALL = "wall time"
START_UP = "start-up"
AFTER_START_UP = "after start-up"
GPU_TIME = "GPU time"
KERNEL_TIME = "kernel time"


@dataclass
class Counters:
    """What Nsight Compute read of the hardware during one call."""

    dram_bytes: float | None
    stalls: dict[str, float]  # the shares of the longest kernel's waiting, by reason


@dataclass
class Evidence:
    """One traced call of each contender that an explanation is about."""

    steps: list[Step]
    counters: list[Counters] | None = None


@dataclass
class Trial:
    """One remedy, or several together, checked and raced against the step."""

    parts: list[str]  # the remedies' names
    lines: str = ""  # the source that ran
    lowers_precision: bool = False
    predicted: float | None = None  # the speed-up that the findings promise
    once_s: float | None = None  # what compiling, tuning or capturing cost
    error: float | None = None  # relative; for a remedy that lowers the precision, and so is not checked
    steps_checked: int = 0  # with none, only one call's returned value was compared
    failure: str = ""  # why it could not be tried
    before: Entry = field(default_factory=Entry)
    after: Entry = field(default_factory=Entry)

    @property
    def name(self) -> str:
        """What a table calls it."""
        return " + ".join(self.parts)


@dataclass
class KernelSamples:
    """One kernel in the runs of a command."""

    launches: int  # in one run
    ns: list[int]  # of all those launches, for each run


@dataclass
class CommandRuns:
    """The runs of one command. They pair up with those of the command that it took turns with."""

    title: str
    times: dict[str, list[int]] = field(default_factory=dict)  # nanoseconds, by the part of a run
    kernels: dict[str, KernelSamples] = field(default_factory=dict)  # by full name
    step: Step | None = None  # of one traced run, after its start-up


@dataclass
class CommandRace:
    """Two commands that took turns. The status and its reason are the second one's."""

    sides: tuple[CommandRuns, CommandRuns]
    machine: Machine
    status: Status = "ok"
    reason: str = ""
    explained_part: str = GPU_TIME  # the part of a run whose work the sides' steps hold
    notes: list[str] = field(default_factory=list)
