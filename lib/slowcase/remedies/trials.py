"""Check each remedy over several consecutive steps, and race it against the step by the wall clock."""

import gc
import inspect
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch

from slowcase import timing
from slowcase.casebook import recording
from slowcase.errors import UsageError, first_line, unknown
from slowcase.explaining import rules
from slowcase.gpu import flags
from slowcase.model import stats
from slowcase.model.measurements import Case, Entry
from slowcase.model.step import Step
from slowcase.racing.checking.referee import Referee
from slowcase.racing.contender import Contender
from slowcase.racing.race import no_inputs
from slowcase.racing.staging import state
from slowcase.racing.staging.keeper import FirstCall, Keeper
from slowcase.racing.staging.sightings import TRAINERS
from slowcase.racing.staging.stage import Stage
from slowcase.racing.staging.uses import Uses
from slowcase.remedies import built_in as remedies
from slowcase.remedies import compile_cache, graphs, sides
from slowcase.remedies.built_in import ANOTHER_STEP, BUILT_IN, COMPILE, GRAPH, Function, Remedy
from slowcase.remedies.sides import Side, TimedStep
from slowcase.remedies.step_checks import Standard, Unchecked
from slowcase.remedies.trajectories import Recorder

STEP, REMEDY = "the step", "the remedy"
WORTH_COMBINING = 1.02
CHECKED_STEPS, FEWER_CHECKED_STEPS = (1, 2, 4, 8), (1, 2, 4)
LONG_STEP_US = 5e5  # from which the fewer are checked
COMBINED_WARM_UP = 3  # steps before a graph is captured, since torch.compile may compile in the second too
FIXED_BATCH = "Profile it on one fixed batch"


def _users(name: str, function: Callable[..., Any]) -> Remedy:
    if not callable(function):
        raise UsageError(f"The remedy {name!r} must be a function, not a {type(function).__name__}.")
    parameters = inspect.signature(function).parameters.values()
    if any(
        p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters
    ):
        return Remedy(name, wrap=function)
    if function is torch.compile:  # its first argument has a default
        return Remedy(name, wrap=function)
    return Remedy(name, wrap=lambda _: function, group=ANOTHER_STEP)


def _refereed(step: Function, other: Function) -> Entry:
    """Check one call as a race does, which also finds an output that was never written."""
    with (stage := Stage(no_inputs, [step, other])).in_use():
        contenders = [Contender(*pair, stage) for pair in zip((STEP, REMEDY), stage.players, strict=True)]
        Referee(stage, timing.WallClock(), None, None, None).check_before(contenders)
    return contenders[1].entry


def _is_missed(trainer: object, uses: Uses) -> bool:
    """Say whether a remedy has no optimizer, scheduler or scaler of its own in this one's place."""
    kind = next(kind for kind in TRAINERS if isinstance(trainer, kind))
    return not any(isinstance(own, kind) for own in uses.optimizers)


class Trials:
    """Tries remedies on one step. Each starts from the user's own state, which `keeper` puts back."""

    def __init__(self, step: Function, profile: Step, budget: float, keeper: Keeper) -> None:
        self.step, self.profile, self.budget = step, profile, budget
        self._keeper = keeper
        self._findings = rules.everything(profile)
        self._first = keeper.watch(step, lambda _: step())
        if self._first.error:
            raise self._first.error
        keeper.restore()
        self._arrays = dict(keeper.arrays)
        self._models = remedies.models_to_convert(self._first.uses)
        weights = [*state.named_tensors(self._first.uses).values(), *self._arrays.values()]
        self._gpus = {weight.device.index for weight in weights if getattr(weight, "is_cuda", False)}

    @property
    def _device(self) -> int | None:
        """The step's GPU, or None if that is the current one."""
        others = self._gpus - {torch.cuda.current_device()} if self._gpus else set()
        return min(others, default=None)

    def built_in(self) -> list[Remedy]:
        """List the built-in remedies that apply."""
        exact = remedies.at_equal_precision(self.profile, self._models, self._device)
        return exact + remedies.less_precise(self.profile)

    @cached_property
    def _standard(self) -> Standard | Unchecked:
        if self._first.one_way:
            return Unchecked(f"it advances {self._first.one_way[0]}, which cannot be put back. {FIXED_BATCH}")
        checked = CHECKED_STEPS if self.profile.wall_us < LONG_STEP_US else FEWER_CHECKED_STEPS
        try:
            return Standard(
                self.step, self._keeper, partial(Recorder, self._first.uses, self._arrays), checked
            )
        except Unchecked as error:
            return error

    def _predicted(self, parts: Sequence[Remedy]) -> float | None:
        """Return the speed-up that the findings promise. A shorter kernel wins nothing if the host lags."""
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

    def _first_call_of(self, own: Sequence[Remedy]) -> FirstCall:
        """Watch a call of the user's own remedies, which may bring models of their own."""
        first = self._keeper.watch(
            [part.wrap for part in own], lambda _: remedies.apply(own, self.step, {})()
        )
        if first.error:
            raise first.error
        uses, steps_uses = first.uses, self._first.uses
        if set(map(id, uses.modules)) & set(map(id, steps_uses.modules)):
            # On the same model, it must also move an optimizer or a scheduler that it never mentions.
            uses.optimizers = [
                *(one for one in steps_uses.optimizers if _is_missed(one, uses)),
                *uses.optimizers,
            ]
        return first

    @contextmanager
    def _from_the_start(self) -> Iterator[None]:
        with flags.kept():
            self._keeper.restore()
            yield

    def _checked(
        self, parts: Sequence[Remedy], standard: Standard, row: dict[str, Any]
    ) -> tuple[Side, Entry]:
        """Apply the remedies and record their steps. Returns their side, and an entry with the verdict."""
        own = [part for part in parts if part.wrap]
        with self._from_the_start():
            first = self._first_call_of(own) if own else self._first
        once_s = max(0, first.nanoseconds - self._first.nanoseconds) / 1e9
        if parts[-1].name == GRAPH:
            with self._from_the_start():
                eager = remedies.apply(own, self.step, {})
                graphs.refuse_unless_safe(eager, self._keeper, self.profile, len(self._gpus))
        with self._from_the_start():
            is_another_step = any(part.group == ANOTHER_STEP for part in parts)
            recorder = Recorder(first.uses, {} if is_another_step else self._arrays)
            step = TimedStep(parts, self.step, self._models)
            trajectory = standard.record(recorder, step.made, sum(part.steps_taken for part in parts))
            side = Side(step.function, self._keeper.uses)
        row["once_s"] = once_s + max(0.0, step.seconds - standard.checked[-1] * step.last_seconds)
        if any(part.lowers_precision for part in parts):
            row["error"] = standard.error_of(trajectory)
            return side, Entry()
        row["steps_checked"] = standard.checked[-1]
        if own and not standard.has_effects and (entry := _refereed(self.step, step.function)).status != "ok":
            return side, entry
        fault, notes = standard.judge(trajectory)
        return side, Entry("wrong", fault) if fault else Entry(notes=notes)

    def _try(self, parts: Sequence[Remedy], row: dict[str, Any]) -> None:
        if isinstance(self._standard, Unchecked):
            raise UsageError(f"the step itself cannot be checked: {self._standard}")
        remedy, verdict = self._checked(parts, self._standard, row)
        entries = {STEP: Entry(), REMEDY: verdict}
        if verdict.status == "ok":
            with self._from_the_start():
                self.step()  # a new optimizer makes its state
                entries = sides.race({STEP: Side(self.step, self._keeper.uses), REMEDY: remedy}, self.budget)
            entries[REMEDY].notes += verdict.notes
        row["entries"] = recording.case_as_json(Case({}, entries, "warm"))["entries"]

    def row(self, parts: Sequence[Remedy]) -> dict[str, Any]:
        """Try one remedy, or several together, and return what verification.py shows."""
        if len(parts) > 1:
            graph = remedies.cuda_graph(self._device, COMBINED_WARM_UP)
            parts = [graph if part.name == GRAPH and not part.wrap else part for part in parts]
        row = {
            "remedy": " + ".join(part.name for part in parts),
            "lines": "\n".join(part.lines for part in parts if part.lines),
            "lowers_precision": any(part.lowers_precision for part in parts),
            "predicted": self._predicted(parts),
        }
        began = time.time()
        try:
            self._try(parts, row)
        except KeyboardInterrupt:
            compile_cache.remove_empty_files(since=began - 1)  # a file's time is coarser than the clock
            raise
        except Exception as error:
            cause = str(error) if isinstance(error, UsageError) else first_line(error)
            if compile_cache.SYMPTOM in str(error):
                compile_cache.remove_empty_files()
                cause = compile_cache.MENDED
            row["failure"] = recording.without_paths(cause)[:400]
        gc.collect()  # a graph holds its memory
        return row


def _speedup(row: dict[str, Any]) -> stats.Interval:
    sides = [row["entries"][name]["end_to_end_ns"] for name in (STEP, REMEDY)] if "entries" in row else [[]]
    return stats.paired_ratio(*sides) if all(sides) else stats.Interval(0, 0, 0)


def _combinations(tried: list[tuple[Remedy, stats.Interval]]) -> list[list[Remedy]]:
    """Combine all that helped, with a graph too, since faster kernels can leave a step launch-bound."""
    winners = [
        (remedy, gain.ratio)
        for remedy, gain in tried
        if gain.points_above(1) and gain.ratio > WORTH_COMBINING
    ]
    best = {remedy.group or remedy.name: remedy for remedy, _ in sorted(winners, key=lambda pair: pair[1])}
    chosen = [remedy for remedy, _ in tried if remedy in best.values()]
    chosen.sort(key=lambda remedy: remedy.group != ANOTHER_STEP)  # that one takes the place of the step
    with_graph = [r for r, gain in tried if r.name == GRAPH and gain.ratio and chosen and r not in chosen]
    return [parts for parts in (chosen, chosen + with_graph if with_graph else []) if len(parts) > 1]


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
    own = [_users(name, function) for name, function in more.items()]
    with flags.kept(), (keeper := Keeper(keeps_variables=True)).restoring():
        trials = Trials(step, profile, budget, keeper)
        built_in = trials.built_in()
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
