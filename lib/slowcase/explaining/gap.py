"""The gap between a contender and its rival or its ceiling, and the findings that account for it."""

import math
import statistics
from dataclasses import dataclass, replace

from slowcase.explaining import pairs, ranking
from slowcase.explaining.finding import Finding
from slowcase.explaining.kinds import Slows
from slowcase.model.measurements import Case
from slowcase.model.step import Raced, Step

MOST_CAUSES = 3
SLOWER_HOST = 1.5  # times the rival's host time


def as_contender(step: Step, name: str, case: Case, moved_bytes: float) -> Step:
    """Return a traced step with its race's times. Its one traced call may have been slower than those."""
    entry = case.entries[name]
    time_us, host_us, wall_us = (
        statistics.median(samples) / 1e3 for samples in (entry.time_ns, entry.host_ns, entry.end_to_end_ns)
    )
    if (
        not entry.held
    ):  # only traced calls give its time, and tracing slows a copy that the host takes part in
        time_us = min(time_us, wall_us)
    traced_us = step.busy_us or sum(operation.us for operation in step.operations)
    if traced_us > time_us:
        step = step.with_work_scaled(time_us / traced_us)
    raced = Raced(name, time_us, host_us, case.cache, moved_bytes, case.flops or 0, case.peak_tflops)
    return replace(step, wall_us=wall_us, peak_gbs=case.peak_gbs, raced=raced)


def host_us(contender: Step | None) -> float:
    """Return the time in which a contender's call returns."""
    return contender.raced.host_us if contender and contender.raced else 0


@dataclass(frozen=True)
class Gap:
    """A contender beside its faster rival, or with `fast` None, beside its ceiling."""

    slow: Step
    fast: Step | None
    differs_in_kernel_time: bool
    differs_end_to_end: bool

    @property
    def kernel_us(self) -> float:
        """The gap in kernel time."""
        return pairs.lost_us(self.slow, self.fast) if self.differs_in_kernel_time else 0.0

    @property
    def whole_us(self) -> float:
        """The gap end to end, or that in kernel time if it is larger."""
        if not self.differs_end_to_end:
            return self.kernel_us
        return max(
            self.kernel_us, self.slow.wall_us - (self.fast.wall_us if self.fast else self.slow.least_us())
        )

    @property
    def pairs(self) -> list[pairs.Pair]:
        """The slower side's longest kernels, the one with most of the gap first."""
        return pairs.of(self.slow, self.fast)

    @property
    def _has_a_slow_host(self) -> bool:
        """Whether the host's speed can be to blame. A slow host lengthens no kernel."""
        slow, fast = self.slow, self.fast
        if not fast:
            return (slow.busy_us or slow.time_us) <= slow.wall_us / 2
        # On a log scale, the ratio of kernel times is then over half of the ratio end to end.
        is_mostly_in_kernels = (
            self.differs_in_kernel_time
            and slow.time_us > math.sqrt(slow.wall_us / fast.wall_us) * fast.time_us
        )
        if is_mostly_in_kernels and slow.kernel_launches <= fast.kernel_launches:
            return False
        return host_us(slow) >= SLOWER_HOST * host_us(fast)

    def _us_for(self, finding: Finding) -> float:
        if finding.slows == Slows.WORK:
            return self.kernel_us
        if finding.slows != Slows.BOTH and not self.differs_end_to_end:
            return 0
        return 0 if finding.slows == Slows.FEEDING and not self._has_a_slow_host else self.whole_us

    def causes(self) -> list[Finding]:
        """Return the few findings that account for most of it."""
        stakes = ranking.Stakes(
            self._us_for, ranking.LEAST_SHARE_OF_A_GAP, ranking.ENOUGH_OF_A_GAP * self.kernel_us
        )
        findings = ranking.ranked(ranking.everything(self.slow, self.fast), stakes)
        return ranking.first_of_each_kind(findings)[:MOST_CAUSES]
