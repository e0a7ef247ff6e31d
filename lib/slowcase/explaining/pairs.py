"""A step's longest kernels, each beside the kernel that does its job in the rival."""

from dataclasses import dataclass

from slowcase.model import matching
from slowcase.model.kernels import Kernel, Limits
from slowcase.model.step import Operation, Step

MOST_PAIRS = 3
REACHABLE = 0.75  # of a ceiling, by a good kernel


@dataclass(frozen=True)
class Pair:
    """A kernel of `step`, and its counterpart in `rival_step` if there is one."""

    step: Step
    kernel: Kernel
    rival_step: Step | None
    rival: Kernel | None
    limits: Limits
    us: float  # that it loses: beyond the rival, or with no rival, beyond what a good kernel would take

    @property
    def is_alone(self) -> bool:
        """Whether the step has no rival at all."""
        return self.rival_step is None

    @property
    def rival_name(self) -> str:
        """The name of the rival contender."""
        return self.rival_step.name if self.rival_step else ""

    @property
    def operations(self) -> tuple[Operation, ...]:
        """The operations that launch the kernel, as far as they are known."""
        return tuple(operation for operation in self.step.operations if self.kernel.name in operation.kernels)

    @property
    def wants_fp64(self) -> bool:
        """Whether its inputs are fp64. Only a rival's code can show that those need no fp64 arithmetic."""
        return self.step.operands.has_fp64 and not (self.rival and self.rival.code)


def lost_us(step: Step, rival: Step | None) -> float:
    """Return how much longer the step's work takes than its rival's, or than it must."""
    return max(0.0, step.time_us - (rival.time_us if rival else step.least_us()))


def reachable_us(step: Step, kernel: Kernel) -> float:
    """Return the time that a good kernel would take in its place. Zero if its operators have no floor."""
    total = needed = 0.0
    for operation in step.operations:
        if us := operation.kernels.get(kernel.name):
            total += us
            needed += us * (step.floor_us(operation) or 0) / operation.us / REACHABLE
    return kernel.us * needed / total if total else 0.0


def _allowed_us(step: Step, kernel: Kernel, rival_step: Step | None, rival: Kernel | None) -> float:
    if not rival:
        return 0.0 if rival_step else reachable_us(step, kernel)
    if (rival.name, rival.blocks) == (kernel.name, kernel.blocks):
        return rival.us * kernel.count / rival.count  # more of the same launches is no fault of the kernel
    return rival.us


def of(step: Step, rival_step: Step | None) -> list[Pair]:
    """Pair the step's longest kernels, and put the one that loses most first."""
    if not step.limits:
        return []
    theirs = rival_step.kernels if rival_step else []
    # Kernels that share no name are taken to do the same job in the order of their lengths.
    keys = [lambda kernel: kernel.name, lambda kernel: None]
    pairs = []
    for kernel, rival in matching.matched(step.kernels, theirs, keys, breaks_ties_by_order=True)[:MOST_PAIRS]:
        if kernel:
            beyond = max(0.0, kernel.us - _allowed_us(step, kernel, rival_step, rival))
            pairs.append(
                Pair(step, kernel, rival_step, rival, step.limits, min(beyond, lost_us(step, rival_step)))
            )
    return sorted(pairs, key=lambda pair: -pair.us)
