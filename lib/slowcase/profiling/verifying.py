"""Race each remedy against the step, by the wall clock."""

import gc
import inspect
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from slowcase import timing
from slowcase.casebook import recording
from slowcase.errors import UsageError, first_line, unknown
from slowcase.explaining import rules
from slowcase.gpu import tracer
from slowcase.model import stats
from slowcase.model.measurements import Case
from slowcase.model.step import Step
from slowcase.profiling import remedies
from slowcase.profiling.remedies import AUTOTUNE, COMPILE, GRAPH, Function, Remedy
from slowcase.racing import evidence
from slowcase.racing.race import Race, no_inputs
from slowcase.racing.staging.stage import Stage

STEP, REMEDY = "the step", "the remedy"
WORTH_COMBINING = 1.02
BUILT_IN = (GRAPH, COMPILE, "channels-last", AUTOTUNE, *(f"{name} attention" for name in remedies.BACK_ENDS))
BUILT_IN += ("TF32", "bf16 autocast")


class WallRace(Race):
    def _measure_on_gpu(self, values: dict[str, Any], stage: Stage, first: bool) -> Case:
        return self._measure(values, stage, timing.WallClock(), first)


def _users(name: str, function: Callable[..., Any]) -> Remedy:
    if not callable(function):
        raise UsageError(f"The remedy {name!r} must be a function, not a {type(function).__name__}.")
    parameters = inspect.signature(function).parameters.values()
    if any(
        p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters
    ):
        return Remedy(name, function, "")
    if function is torch.compile:  # its first argument has a default
        return Remedy(name, function, "")
    return Remedy(name, lambda _: function, "", group="another step")


class Trials:
    def __init__(self, step: Function, profile: Step, budget: float) -> None:
        self.step, self.profile, self.budget = step, profile, budget
        self._findings = rules.everything(profile)

    def _predicted(self, parts: Sequence[Remedy]) -> float | None:
        """A shorter kernel wins nothing while the host is what the step waits for."""
        if not all(part.lines for part in parts):
            return None
        profile, won = self.profile, [f for f in self._findings if any(part.wins(f) for part in parts)]
        busy = max(profile.busy_us - sum(f.us for f in won if f.operations), profile.busy_us / 10)
        idle = profile.wall_us - profile.busy_us - sum(max(0, f.us) for f in won if not f.operations)
        launches = 1.0
        if any(part.name == COMPILE for part in parts):
            fused = sum(o.calls for f in won for o in f.operations if not o.flops)
            launches = max(0.2, 1 - fused / max(1, sum(o.calls for o in profile.operations)))
        is_host_bound = profile.on_gpu and idle > profile.wall_us / 4
        host = launches * (profile.busy_us + idle) if is_host_bound else 0
        return profile.wall_us / max(busy + (0 if is_host_bound else idle), host)

    def _prepared(self, parts: Sequence[Remedy]) -> Function:
        """Built and called once, which compiles, tunes or captures."""
        made, tuned = self.step, any(part.name == AUTOTUNE for part in parts)
        for part in parts:
            if part.name == GRAPH and tuned:
                return remedies.Tuner()(lambda: part.apply(made))  # type: ignore[no-any-return]  # noqa: B023
            made = part.apply(made)
        made()
        tracer.synchronize()
        return made

    def _race(self, parts: Sequence[Remedy]) -> dict[str, Any]:
        is_exact, start = not any(part.lowers_precision for part in parts), time.perf_counter()
        made = self._prepared(parts)
        found: dict[str, Any] = {"once_s": max(0.0, time.perf_counter() - start - self.profile.wall_us / 1e6)}
        device = "cuda" if self.profile.on_gpu else "cpu"
        race = WallRace(
            {STEP: self.step, REMEDY: made}, no_inputs, device=device, budget=self.budget, check=is_exact
        )
        found["entries"] = recording.case_as_json(race.run({}))["entries"]
        if not is_exact:
            with (stage := Stage(no_inputs, [self.step, made])).in_use():
                found["error"] = evidence.error_between(stage, *stage.players)
        return found

    def row(self, parts: Sequence[Remedy]) -> dict[str, Any]:
        row = {
            "remedy": " + ".join(part.name for part in parts),
            "lines": "\n".join(part.lines for part in parts if part.lines),
            "lowers_precision": any(part.lowers_precision for part in parts),
            "predicted": self._predicted(parts),
        }
        try:
            row |= self._race(parts)
        except Exception as error:
            cause = str(error) if isinstance(error, UsageError) else first_line(error)
            row["failure"] = recording.without_paths(cause)[:400]
        gc.collect()  # a graph holds its memory
        return row


def _speedup(row: dict[str, Any]) -> stats.Interval:
    sides = [row["entries"][name]["end_to_end_ns"] for name in (STEP, REMEDY)] if "entries" in row else [[]]
    return stats.paired_ratio(*sides) if all(sides) else stats.Interval(0, 0, 0)


def _combinations(tried: list[tuple[Remedy, stats.Interval]]) -> list[list[Remedy]]:
    """All that helped; and those with a graph too, since faster kernels can leave a step launch-bound."""
    winners = [
        (remedy, gain.ratio)
        for remedy, gain in tried
        if gain.points_above(1) and gain.ratio > WORTH_COMBINING
    ]
    best = {remedy.group or remedy.name: remedy for remedy, _ in sorted(winners, key=lambda pair: pair[1])}
    chosen = [remedy for remedy, _ in tried if remedy in best.values()]
    chosen.sort(key=lambda remedy: remedy.group != "another step")  # that one takes the place of the step
    with_graph = [r for r, gain in tried if r.name == GRAPH and gain.ratio and chosen and r not in chosen]
    graphed = sorted(chosen + with_graph, key=lambda remedy: remedy.name == AUTOTUNE)
    return [parts for parts in (chosen, graphed if with_graph else []) if len(parts) > 1]


def run(
    step: Function,
    profile: Step,
    more: Mapping[str, Callable[..., Any]],
    only: Sequence[str] | None,
    budget: float,
) -> list[dict[str, Any]]:
    for name in (only := [only] if isinstance(only, str) else only) or ():
        if name not in BUILT_IN:
            raise unknown("remedy", name, BUILT_IN)
    own, trials = [_users(name, function) for name, function in more.items()], Trials(step, profile, budget)
    with Stage(no_inputs, [step, *more.values()]).in_use():
        step()  # a new optimizer makes its state, which a graph must find in place
        built_in = remedies.that_apply(step, profile) + remedies.less_precise(profile)
        singles = own + [remedy for remedy in built_in if only is None or remedy.name in only]
        rows = [trials.row([remedy]) for remedy in singles]
        tried = [
            (remedy, _speedup(row))
            for remedy, row in zip(singles, rows, strict=True)
            if not remedy.lowers_precision
        ]
        rows += [trials.row(parts) for parts in _combinations(tried)]
    unfit = [name for name in only or () if all(remedy.name != name for remedy in built_in)]
    failure = {"lines": "", "lowers_precision": False, "failure": "it does not apply to this step and device"}
    return rows + [{"remedy": name} | failure for name in unfit]
