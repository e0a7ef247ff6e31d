"""What `slowcase verify` and `slowcase speedup` measure of scripts. results/ shows it."""

from dataclasses import dataclass, field
from typing import Literal

from slowcase.model import stats
from slowcase.model.stats import Interval

Outcome = Literal["same", "other random numbers", "lower precision", "different", "unchecked"]
FEWEST_BLOCKS = 6  # that give an interval


@dataclass
class Check:
    """Whether a new script's answers are those of the old one."""

    outcome: Outcome
    reason: str = ""  # what differs, or why nothing could be compared
    steps: int = 0  # that were compared
    compared: str = ""  # in them, in words
    error: float | None = None  # relative, in the first gradients or outputs, where the precision is lower
    notes: list[str] = field(default_factory=list)

    @property
    def passes(self) -> bool:
        """Whether the new script may take the old one's place."""
        return self.outcome not in ("different", "unchecked")


@dataclass
class SideTimes:
    """One script's figures in a race."""

    name: str
    step_ns: list[float] = field(default_factory=list)  # the mean of each block of steps
    startup_s: float = 0  # what it takes to reach its steady pace, beyond its steps at that pace
    imports_s: float = 0  # the part of that which is the imports at its top
    peak_bytes: int = 0  # that torch allocated on the GPU, or on a CPU, that the process held

    @property
    def step_us(self) -> float:
        """The mean time of a steady step."""
        return sum(self.step_ns) / len(self.step_ns) / 1e3


@dataclass
class ScriptRace:
    """Two scripts that took turns. Their blocks pair up, and hold the same steps."""

    old: SideTimes
    new: SideTimes
    check: Check
    device: str
    step: str  # what one is, in words
    timed_steps: int = 0  # of each script
    notes: list[str] = field(default_factory=list)

    @property
    def speedup(self) -> Interval | None:
        """The old time of a step over the new, or None if the new script was not timed."""
        return stats.ratio_of_totals(self.old.step_ns, self.new.step_ns) if self.new.step_ns else None

    @property
    def once_s(self) -> float:
        """How much longer the new script takes to reach its steady pace, imports aside."""
        return (self.new.startup_s - self.new.imports_s) - (self.old.startup_s - self.old.imports_s)

    def gain_over(self, other: "ScriptRace") -> Interval:
        """Return this new script's speed-up over another's. Each is taken against its own old script."""
        blocks = list(
            zip(self.old.step_ns, self.new.step_ns, other.old.step_ns, other.new.step_ns, strict=False)
        )
        others = [other_new * old / other_old for old, _, other_old, other_new in blocks]
        return stats.ratio_of_totals(others, [new for _, new, _, _ in blocks])


@dataclass
class Attempt:
    """One set of remedies, written into the script and raced against it."""

    parts: list[str]  # the remedies' names, in the order in which they were added
    race: ScriptRace


@dataclass
class Search:
    """All that `speedup` tried on a script, and what it hands over."""

    script: str
    device: str
    attempts: list[Attempt] = field(default_factory=list)  # in the order of their races
    compilers: list[str] = field(default_factory=list)  # the remedies whose first run fills a cache
    best: int | None = None  # the index of the attempt that the diff is of
    diff: str = ""
    folder: str = ""  # in which the diff applies, from where the command ran
    steps: int | None = None  # that the script makes as it stands, if it ended
    obstacles: dict[str, list[str]] = field(default_factory=dict)  # by remedy: why it could not be written
    advice: list[str] = field(default_factory=list)  # what would change the computation, and so was not tried
    notes: list[str] = field(default_factory=list)
    seconds: float = 0
