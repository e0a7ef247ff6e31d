"""Put a case's times and its evidence together, as ranked causes and a table."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from slowcase.explaining import leads, side_by_side
from slowcase.explaining.finding import Finding, duration
from slowcase.explaining.gap import Gap, as_contender
from slowcase.model import stats
from slowcase.model.measurements import Case, default_kind, describe
from slowcase.model.outcomes import Evidence
from slowcase.model.step import LAUNCH_BOUND, NOT_SHOWN, Step
from slowcase.results.report import Block, Findings, Report, Reported, Table, Text

# Below these ratios there is no gap to explain. The host's time is the noisier.
LEAST_GAP, LEAST_END_TO_END_GAP = 1.03, 1.2
NEAR_ITS_CEILING = 0.8
MOSTLY_IDLE = 2  # a lone contender's time end to end, over its kernel time
LEAST_STALLED = 0.1  # of a lone contender's time, for its host to be looked at
NOT_RECORDED = "The recording has no evidence for this case: only a live run can gather it."


@dataclass(frozen=True, repr=False, eq=False)
class Explanation(Reported):
    """Why a contender is slower than its rival, or than its ceiling."""

    headline: str
    causes: list[Finding]  # the largest first
    table: pd.DataFrame  # the contenders side by side
    limit: str = ""  # with no cause: where the gap lies, and what to measure next

    @property
    def sentences(self) -> list[str]:
        """Each cause's evidence, or else that there is no cause."""
        return [cause.text for cause in self.causes] or [f"No cause found. {self.limit}".strip()]

    def in_words(self, label: str = "") -> list[Block]:
        """Return the blocks that give the headline and the causes."""
        causes = Findings(self.causes, is_compact=True) if self.causes else Text(self.sentences[0])
        return [Text(self.headline, label, leads_in=True), causes]

    def report(self) -> Report:
        data = {
            "headline": self.headline,
            "causes": self.causes,
            "limit": self.limit,
            "table": self.table.to_dict(),
        }
        return Report([*self.in_words(), Table(self.table, with_index=True)], data)


def _against_the_rival(case: Case, slow: Step, fast: Step) -> tuple[Gap, str, bool]:
    """Return the gap, its headline, and whether it is large enough to explain."""
    entries = [case.entries[step.name] for step in (slow, fast)]
    kernel = stats.paired_ratio(*(entry.time_ns for entry in entries))
    whole = stats.paired_ratio(*(entry.end_to_end_ns for entry in entries))
    on_gpu = kernel.points_above(LEAST_GAP) and slow.time_us > fast.time_us
    gap = Gap(slow, fast, on_gpu, on_host=whole.points_above(LEAST_GAP))
    # The paired ratios decide, but the sentence quotes the medians that stand in the table under it.
    in_kernel_time, end_to_end = slow.time_us / fast.time_us, slow.wall_us / fast.wall_us
    if default_kind(entries) == "kernel":
        headline = f"{slow.name} takes {in_kernel_time:.2f} times as long as {fast.name} in kernel time"
        headline += f" ({end_to_end:.2f} end to end)"
        main, loss = kernel, kernel if on_gpu else whole
        is_slower = on_gpu or whole.points_above(LEAST_END_TO_END_GAP)
    else:
        headline = f"{slow.name} takes {end_to_end:.2f} times as long as {fast.name}"
        if all(entry.has_kernel_time for entry in entries):
            headline += f" end to end ({in_kernel_time:.2f} in kernel time)"
        main = loss = whole
        is_slower = gap.on_host
    if is_slower:
        ending = ", but not in every round: confirm that with more rounds" if loss.low <= 1 else ""
    elif main.points_below(1 / LEAST_GAP):
        ending = ", so it is the faster one"
    elif main.inverse().verdict() == "slower":
        ending = ", which is too small a loss to explain"
    else:
        ending = ", which is no clear loss"
    return gap, f"{headline}{ending}.", is_slower


def _against_its_ceiling(step: Step) -> tuple[Gap, str, bool]:
    """Return the gap, its headline, and whether it is large enough to explain."""
    least_us = step.least_us()
    on_gpu = least_us < NEAR_ITS_CEILING * step.time_us
    # The time of a call that waits takes in its idle time, so that shows only among its stalls.
    stalled_us = sum(stall.us for stall in step.stalls) - step.idle_us(LAUNCH_BOUND, NOT_SHOWN)
    on_host = step.wall_us > MOSTLY_IDLE * step.time_us or stalled_us > LEAST_STALLED * step.wall_us
    headline = f"{step.name} takes {duration(step.time_us)}"
    headline += f" in kernel time ({duration(step.wall_us)} end to end)" if step.limits else ""
    headline += f", and at its ceiling it would take {duration(least_us)}." if least_us else "."
    return Gap(step, None, on_gpu, on_host), headline, on_gpu or on_host


def explain(case: Case, names: Sequence[str], evidence: Evidence | None) -> Explanation:
    """Say why the first of `names` is slower than the second, or with no second, than its ceiling."""
    steps = evidence.steps if evidence else [Step("", False, 0, 0) for _ in names]
    counters = evidence.counters if evidence else None
    moved_bytes = case.bytes or steps[-1].operands.bytes
    slow, *rivals = (
        as_contender(step, name, case, moved_bytes) for step, name in zip(steps, names, strict=True)
    )
    gap, headline, is_slower = (
        _against_the_rival(case, slow, rivals[0]) if rivals else _against_its_ceiling(slow)
    )
    if case.values:
        headline = f"With {describe(case.values)}, {headline}"
    causes = gap.causes() if is_slower and evidence else []
    if causes and not slow.limits:
        headline += f" {leads.on_a_cpu(gap)}"
    limit = ""
    if is_slower and not causes:
        limit = leads.lead(gap, has_counters=counters is not None) if evidence else NOT_RECORDED
    return Explanation(headline, causes, side_by_side.table(gap, counters or (), causes), limit)
