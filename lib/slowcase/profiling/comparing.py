"""Two profiles: which operators account for the change, and whether that fails a gate."""

import math
from collections import Counter
from dataclasses import replace

import pandas as pd

from slowcase.explaining.finding import duration
from slowcase.model.stats import Interval
from slowcase.model.step import Step
from slowcase.results.report import Block, Report, Reported, Text, terminal_table

MOST_ROWS = 25
FEW_LOST = 0.01  # of a trace's launches; those at its very end may have had no time to run
KERNEL_DRIFT, HOST_DRIFT = 0.02, 0.2  # twice what results/changes.py takes as a standard deviation, or more
COLUMNS = ["operator", "old_calls", "new_calls", "old_us", "new_us"]


def _one_step(whole: Step) -> Step:
    """Return the mean step of a trace that marks several."""
    step = whole.with_work_scaled(1 / whole.steps)
    operations = [
        replace(operation, calls=math.ceil(operation.calls / whole.steps)) for operation in step.operations
    ]
    return replace(step, wall_us=whole.wall_us / whole.steps, operations=operations)


def _by_operator(step: Step) -> tuple[Counter[str], dict[str, float]]:
    calls = Counter[str]()
    times: dict[str, float] = {}
    for operation in step.operations:
        name = f"{operation.name} (backward)" if operation.backward else operation.name
        calls[name] += operation.calls
        times[name] = times.get(name, 0) + operation.us
    return calls, times


def _lost_share(step: Step) -> float:
    return step.lost_launches / (step.lost_launches + step.launches or 1)


def _change(old_us: float, new_us: float, drift: float) -> Interval:
    """Return new time over old. Each is one sample, so the interval is only the usual drift."""
    ratio = new_us / (old_us or math.nan)
    return Interval(ratio, ratio / (1 + drift), ratio * (1 + drift))


class Comparison(Reported):
    """What `compare` says of two profiles. If they mark different numbers of steps, it takes one of each."""

    def __init__(self, old: Step, new: Step, threshold: float) -> None:
        self._takes_one_step = bool(old.steps and new.steps and old.steps != new.steps)
        self._old, self._new = (_one_step(old), _one_step(new)) if self._takes_one_step else (old, new)
        self.outcome, self.fails = self._verdict(threshold)

    @property
    def table(self) -> pd.DataFrame:
        """A row for each operator, the largest change first. The changes add up to that of all operators."""
        old_calls, before = _by_operator(self._old)
        new_calls, after = _by_operator(self._new)
        names = sorted(before | after, key=lambda name: -abs(after.get(name, 0) - before.get(name, 0)))
        rows = [
            (name, old_calls[name], new_calls[name], before.get(name, 0), after.get(name, 0))
            for name in names
        ]
        table, rest = (pd.DataFrame(part, columns=COLUMNS) for part in (rows[:MOST_ROWS], rows[MOST_ROWS:]))
        if len(rest):
            table.loc[len(table)] = [f"({len(rest)} others)", *(rest[column].sum() for column in COLUMNS[1:])]
        return table.assign(
            change_us=table.new_us - table.old_us, ratio=table.new_us / table.old_us.replace(0, math.nan)
        )

    def _totals(self) -> list[str]:
        old, new = self._old, self._new
        times = {"Busy": (old.busy_us, new.busy_us), "Wall": (old.wall_us, new.wall_us)}
        lines = [
            f"{name} time: {duration(before)} -> {duration(after)} ({after / (before or math.nan):.3f})"
            for name, (before, after) in times.items()
        ]
        if old.device != new.device:
            lines.append(f"Device: {old.device} -> {new.device}")
        for side, step in (("Old", old), ("New", new)):
            if self._takes_one_step:
                lines.append(f"{side}: The times are of one step, from its total over {step.steps:,}.")
            elif step.steps > 1:
                lines.append(f"{side}: The times are totals over the trace's {step.steps:,} steps.")
            if step.lost_launches:
                lines.append(f"{side}: {step.lost_launches:,} launches have no record of their work.")
        return lines

    def _doubts(self) -> list[str]:
        """List what makes the two sides' times unfit to compare."""
        old, new = self._old, self._new
        doubts = []
        if _lost_share(old) > FEW_LOST:
            doubts.append(f"the old trace lacks the records of {_lost_share(old):.0%} of its launches")
        if (old.paused_us or new.paused_us) and not new.on_gpu:
            doubts.append("the machine was busy")
        if new.on_gpu and not old.on_gpu:
            doubts.append("only the new one has work on a GPU")
        return doubts

    def _verdict(self, threshold: float) -> tuple[str, bool]:
        """Return the last line of the comparison, and whether it fails a gate."""
        old, new = self._old, self._new
        at = f"at a threshold of {100 * threshold:g}%."
        if old.on_gpu and not new.on_gpu:
            return "Lost: the new trace has no work on a GPU.", True
        if _lost_share(new) > FEW_LOST:
            return f"Lost: the new trace lacks the records of {_lost_share(new):.0%} of its launches.", True
        busy = _change(old.busy_us, new.busy_us, KERNEL_DRIFT)
        wall = _change(old.wall_us, new.wall_us, HOST_DRIFT)
        doubts = self._doubts()
        if not doubts and busy.is_regression(threshold):
            return f"REGRESSION: busy time grew, {at}", True
        is_traced = old.host_is_traced or new.host_is_traced
        if not is_traced and not new.paused_us and wall.is_regression(threshold):
            return f"REGRESSION: wall time grew, {at}", True
        if busy.ratio > 1 + threshold:
            doubts.append(f"busy time is {busy.ratio:.2f} times the old")
        if wall.ratio > 1 + threshold:
            cause = "the profiler slowed the host" if is_traced else "a host's speed drifts"
            doubts.append(f"wall time is {wall.ratio:.2f} times the old, but {cause}")
        if bool(old.steps) != bool(new.steps):
            doubts.append("only one of them marks its steps")
        return f"Unsettled: {'; '.join(doubts)}." if doubts else f"No regression, {at}", False

    def report(self) -> Report:
        table = self.table
        blocks: list[Block] = [
            terminal_table(table.round({"old_us": 1, "new_us": 1, "change_us": 1, "ratio": 3})),
            Text("\n".join(self._totals())),
            Text(f"Each side is one sample, so there is no interval.\n{self.outcome}"),
        ]
        times = {
            f"{side}_{name}": getattr(step, name)
            for side, step in (("old", self._old), ("new", self._new))
            for name in ("busy_us", "wall_us")
        }
        return Report(blocks, {"operators": table, **times, "outcome": self.outcome, "fails": self.fails})
