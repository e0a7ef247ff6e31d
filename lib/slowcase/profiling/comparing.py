"""Two profiles: which operators account for the change."""

import math
from collections import Counter
from dataclasses import replace

import pandas as pd

from slowcase.explaining.finding import duration
from slowcase.model.step import Step

MOST_ROWS = 25
FEW_LOST = 0.01  # of a trace's launches; those at its very end may have had no time to run
KERNEL_DRIFT, HOST_DRIFT = 0.02, 0.2  # twice what `compare` takes as a standard deviation, or more


def _one_step(whole: Step) -> Step:
    count = whole.steps
    return replace(
        whole,
        wall_us=whole.wall_us / count,
        busy_us=whole.busy_us / count,
        operations=[replace(o, calls=math.ceil(o.calls / count), us=o.us / count) for o in whole.operations],
        notes=[note for note in whole.notes if "totals" not in note]
        + [f"The times are of one step, from its total over {count:,}."],
    )


def alike(old: Step, new: Step) -> tuple[Step, Step]:
    """Step for step, if they mark different numbers of them."""
    if old.steps and new.steps and old.steps != new.steps:
        return _one_step(old), _one_step(new)
    return old, new


def _by_operator(step: Step) -> tuple[Counter[str], dict[str, float]]:
    calls, times = Counter[str](), dict[str, float]()
    for operation in step.operations:
        name = operation.name + (" (backward)" if operation.backward else "")
        calls[name] += operation.calls
        times[name] = times.get(name, 0) + operation.us
    return calls, times


def table(old: Step, new: Step) -> pd.DataFrame:
    """Largest change first. The changes add up to that of all the operators' time."""
    (old_calls, before), (new_calls, after) = _by_operator(old), _by_operator(new)
    rows = [
        (name, old_calls[name], new_calls[name], before.get(name, 0), after.get(name, 0))
        for name in before | after
    ]
    rows.sort(key=lambda row: -abs(row[4] - row[3]))
    columns = ["operator", "old_calls", "new_calls", "old_us", "new_us"]
    found, rest = (pd.DataFrame(part, columns=columns) for part in (rows[:MOST_ROWS], rows[MOST_ROWS:]))
    if len(rest):
        found.loc[len(found)] = [f"({len(rest)} others)", *(rest[column].sum() for column in columns[1:])]
    return found.assign(
        change_us=found.new_us - found.old_us, ratio=found.new_us / found.old_us.replace(0, math.nan)
    )


def totals(old: Step, new: Step) -> list[str]:
    pairs = {"Busy": (old.busy_us, new.busy_us), "Wall": (old.wall_us, new.wall_us)}
    lines = [
        f"{name} time: {duration(a)} -> {duration(b)} ({b / (a or math.nan):.3f})"
        for name, (a, b) in pairs.items()
    ]
    lines += [f"Device: {old.device} -> {new.device}"] if old.device != new.device else []
    lines += [
        f"{side}: {note}"
        for side, step in (("Old", old), ("New", new))
        for note in step.notes
        if "total" in note or "record" in note
    ]
    return lines


def _lost_share(step: Step) -> float:
    return step.lost_launches / (step.lost_launches + step.launches or 1)


def _doubts(old: Step, new: Step) -> list[str]:
    """List what makes the two sides' times unfit to compare."""
    doubts = []
    if _lost_share(old) > FEW_LOST:
        doubts.append(f"the old trace lacks the records of {_lost_share(old):.0%} of its launches")
    if (old.paused_us or new.paused_us) and not new.on_gpu:
        doubts.append("the machine was busy")
    if new.on_gpu and not old.on_gpu:
        doubts.append("only the new one has work on a GPU")
    return doubts


def verdict(old: Step, new: Step, threshold: float) -> tuple[str, bool]:
    """Return the last line of a comparison, and whether it fails a gate."""
    at = f"at a threshold of {100 * threshold:g}%."
    if old.on_gpu and not new.on_gpu:
        return "Lost: the new trace has no work on a GPU.", True
    if _lost_share(new) > FEW_LOST:
        return f"Lost: the new trace lacks the records of {_lost_share(new):.0%} of its launches.", True
    busy, wall = new.busy_us / (old.busy_us or math.nan), new.wall_us / old.wall_us
    doubts = _doubts(old, new)
    if not doubts and busy > 1 + max(threshold, KERNEL_DRIFT):
        return f"REGRESSION: busy time grew, {at}", True
    is_traced = old.host_is_traced or new.host_is_traced
    if not is_traced and not new.paused_us and wall > 1 + max(threshold, HOST_DRIFT):
        return f"REGRESSION: wall time grew, {at}", True
    if busy > 1 + threshold:
        doubts.append(f"busy time is {busy:.2f} times the old")
    if wall > 1 + threshold:
        cause = "the profiler slowed the host" if is_traced else "a host's speed drifts"
        doubts.append(f"wall time is {wall:.2f} times the old, but {cause}")
    if bool(old.steps) != bool(new.steps):
        doubts.append("only one of them marks its steps")
    return f"Unsettled: {'; '.join(doubts)}." if doubts else f"No regression, {at}", False
