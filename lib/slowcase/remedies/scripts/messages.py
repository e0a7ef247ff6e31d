"""What passes between the process that runs a race and each script's own. Importing it loads no torch."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from slowcase.hosting.outline import Stepping

if TYPE_CHECKING:
    from slowcase.remedies.scripts.moments import Moment
    from slowcase.remedies.trajectories import Parts

TO_THE_END = 1 << 62  # as the step at which to stop next


@dataclass(frozen=True)
class Orders:
    """How a script is to run until its first stop. After each stop it is sent the step of the next."""

    stepping: Stepping
    checked: tuple[int, ...]  # the steps after which it records a Moment
    warm: int  # the step with which its start-up is over
    first_stop: int
    nudge_seed: int | None = None  # if its arithmetic is to be moved by rounding errors
    nudge_scale: float = 1
    other_seed: int = 0  # if it is to draw other random numbers, once its models are made
    reseeds_its_models: bool = False  # so that it draws others from its first line on

    @property
    def is_evidence(self) -> bool:
        """Whether the run only shows how far rounding or chance moves the answers, and is not timed."""
        return self.nudge_seed is not None or bool(self.other_seed)


@dataclass
class Stop:
    """What a script has done since its last stop. Moments in time are on the clock of `time.monotonic`."""

    process: int
    steps: int = 0
    frozen: list[int] = field(default_factory=list)  # its workers, which it thaws itself
    ns: float = 0  # that the steps since the last stop took
    moments: "dict[int, Moment]" = field(default_factory=dict)
    settings: "Parts" = field(default_factory=dict)  # of its optimizers, in the latest step
    imported_at: float = 0
    warm_at: float = 0
    recording_s: float = 0  # that Moments took before then
    peak_bytes: int = 0
    largest_nudge: float = 0
    has_ended: bool = False
    failure: str = ""
