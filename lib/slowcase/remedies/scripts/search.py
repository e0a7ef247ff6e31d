"""`slowcase speedup`: race sets of remedies against a script, and build on those that win.

Each run of a script costs its start-up, so there are few rounds, with many runs side by side:

1. A ladder of the light remedies, each rung with one more, and on top of it a graph and each way of
compiling. 2. The best of those without the rungs that gained nothing, and with each of them put back. 3. That
with all the rungs that did gain now.
"""

import os
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from slowcase.explaining import kinds
from slowcase.explaining.finding import amount
from slowcase.hosting import surveying
from slowcase.hosting.outline import Loop, Outline
from slowcase.hosting.script import Script
from slowcase.model.scripts import Attempt, ScriptRace, Search
from slowcase.model.step import Step
from slowcase.remedies.editing import diffs
from slowcase.remedies.progress import Progress
from slowcase.remedies.remedy import Remedy, situation_of
from slowcase.remedies.scripts import heat
from slowcase.remedies.scripts.arena import Arena
from slowcase.remedies.scripts.candidates import Candidates, Parts, names_of
from slowcase.remedies.scripts.heat import Heat
from slowcase.remedies.scripts.judging import RESEEDED_RUNS, Evidence, draws_random_numbers
from slowcase.remedies.scripts.plan import plan_for
from slowcase.remedies.scripts.verifying import judged
from slowcase.remedies.step_checks import NUDGED_RUNS

BLOCK_SECONDS = 0.1
WORTH_A_LINE = 1.03  # the least gain for which a remedy stays in the diff
MOST_MEMORY = 0.9  # of what is free, that an edited script may take
PAGE_SECONDS = 12.0  # that are kept for checking the last heat, and for writing the page
PATIENCE = 0.6  # of the time, after which slow compilers are no longer waited for if another is ready
EXACT_SHARE = 0.6  # of the time, for the remedies at equal precision, if others are to be tried too
LONG_SECONDS = 600  # from which there is time for the slowest compilers
MOST_PUT_BACK = 4
CUT_SHORT = "The time ran out before all was tried. More --minutes may find a larger gain, or a smaller diff."
INTERRUPTED = "It was interrupted, so this is the best so far."


@dataclass(frozen=True)
class Request:
    """What the user has asked for."""

    remedies: Collection[Remedy]
    seconds: float
    lowers_precision: bool = False
    loop: Loop | None = None


@dataclass
class Started:
    """A heat that has been started, and its sets of remedies."""

    heat: Heat
    sets: list[Parts]


def _ladder(parts: Parts) -> list[Parts]:
    return [parts[:count] for count in range(1, len(parts) + 1)]


class Searcher:
    """Runs the rounds, and keeps `result` true at every moment, so that it can be interrupted."""

    def __init__(
        self, script: Script, step: Step, outline: Outline, request: Request, arena: Arena, progress: Progress
    ) -> None:
        self.result = Search(script.name, outline.device, advice=_advice(step))
        self._script = script
        self._step = step
        self._outline = outline
        self._request = request
        self._arena = arena
        self._progress = progress
        self._plan = plan_for(outline, script.name, BLOCK_SECONDS, request.loop)
        self._end = progress.began + request.seconds - min(PAGE_SECONDS, request.seconds / 10)
        self._deadline = self._end
        self._evidence = Evidence(arena, script, self._plan.orders(script, script), self._end)
        self._races: dict[Parts, ScriptRace] = {}  # the latest of each set
        self._best: Parts = ()
        self._is_random = False
        self._heat_seconds = 0.0  # that the quickest took
        if self._plan.total:
            self.result.steps = self._plan.total // self._plan.stepping.period

    def _start(self, sets: Sequence[Parts]) -> Started:
        sets = [parts for parts in dict.fromkeys(sets) if parts]
        scripts = [self._script.edited(self._candidates.files(parts)) for parts in sets]
        return Started(Heat(self._arena, self._plan, self._script, scripts), sets)

    def _refuse_if_too_large(self, race: ScriptRace) -> None:
        free = self._outline.free_gpu_bytes
        if free and race.check.passes and race.new.peak_bytes > max(MOST_MEMORY * free, race.old.peak_bytes):
            race.check.outcome = "unchecked"
            race.check.reason = f"it takes {amount(race.new.peak_bytes)} of the {amount(free)} that are free"

    def _race(self, started: Started, enough_at: float = float("inf")) -> None:
        """Race a heat, check its scripts from the fastest down, and take the fastest that passes."""
        if not started.sets:
            return
        pairs = dict(zip(started.sets, started.heat.race(self._deadline, enough_at), strict=True))
        for parts, pair in pairs.items():
            is_lossy = any(part.lowers_precision for part in parts)
            race = judged(
                pair,
                self._plan,
                self._evidence,
                self._outline.device,
                is_strict=True,
                lowers_precision=is_lossy,
            )
            self._refuse_if_too_large(race)
            self._is_random |= draws_random_numbers(pair.old[0])
            self._progress.say(f"  {' + '.join(names_of(parts))}: {_in_brief(race)}")
            if pair.failure == heat.OUT_OF_TIME:
                self._note(CUT_SHORT)
                if parts in self._races:
                    continue
            self._races[parts] = race
            self.result.attempts.append(Attempt(names_of(parts), race))
            if parts == self._best or self._beats(parts, self._best):
                self._take(parts if self._beats(parts, ()) else ())

    def _note(self, note: str) -> None:
        self.result.notes += [] if note in self.result.notes else [note]

    def _passes(self, parts: Parts) -> bool:
        return parts in self._races and self._races[parts].check.passes

    def _beats(self, parts: Parts, other: Parts) -> bool:
        """Say whether a set passes, and is clearly faster than another. The empty set is the script itself."""
        if not self._passes(parts) or not (speedup := self._races[parts].speedup):
            return False
        if other and not self._passes(other):
            return self._beats(parts, ())
        gain = self._races[parts].gain_over(self._races[other]) if other else speedup
        return speedup.verdict() == "faster" and gain.ratio >= WORTH_A_LINE and gain.points_above(1)

    def _take(self, parts: Parts) -> None:
        """Make a set the one that is handed over."""
        files = self._candidates.files(parts)
        folder = diffs.folder_for(files)
        diff = diffs.unified(files, folder).decode(errors="surrogateescape")
        latest = (
            index for index, each in enumerate(self.result.attempts) if each.race is self._races.get(parts)
        )
        self._best = parts
        self.result.best, self.result.diff, self.result.folder = (
            next(latest, None),
            diff,
            os.path.relpath(folder),
        )

    def _prefer(self, parts: Parts) -> None:
        """Take a set that needs fewer lines, unless the best so far is clearly faster."""
        if self._beats(parts, ()) and not self._beats(self._best, parts):
            self._take(parts)

    def _has_time(self) -> bool:
        has_time = time.monotonic() + self._heat_seconds < self._deadline
        if not has_time:
            self._note(CUT_SHORT)
        return has_time

    def _first_round(self, light: Parts) -> Parts:
        """Race the ladder, and the graph and the compilers on top of it. Returns the rungs that do no harm."""
        began = time.monotonic()
        quick_sets = [*_ladder(light), *((*light, graph) for graph in self._candidates.graphs)]
        slow_sets = [(*light, compiler) for compiler in self._candidates.compilers]
        # Compiling takes longest, so with room for all, it begins first and goes on beside the others.
        has_room = self._arena.room >= len(quick_sets) + len(slow_sets) + 2 + NUDGED_RUNS + RESEEDED_RUNS
        slow = self._start(slow_sets) if has_room else None
        quick = self._start(quick_sets)
        if has_room:
            self._evidence.start_nudged()
        self._race(quick)
        self._heat_seconds = time.monotonic() - began
        culprit = next((rung[-1] for rung in _ladder(light) if not self._passes(rung)), None)
        if culprit:
            if slow:
                slow.heat.abandon()
            rest = tuple(part for part in light if part is not culprit)
            return self._first_round(rest) if self._has_time() else light[: light.index(culprit)]
        if slow_sets:
            self._progress.say(f"Compiling: {', '.join(names_of(self._candidates.compilers))}")
            if has_room and self._is_random:  # since compiled dropout draws other numbers
                self._evidence.start_reseeded()
            patience = self._progress.began + PATIENCE * (self._deadline - self._progress.began)
            self._race(slow or self._start(slow_sets), patience)
        return light

    def _fastest(self, base: Parts, options: Sequence[Remedy]) -> Parts:
        """Return, as a set, the option that gains most on top of `base`. It is empty if none gains."""
        best: Parts = ()
        for option in options:
            if self._beats((*base, option), (*base, *best)):
                best = (option,)
        return best

    def _later_rounds(self, light: Parts) -> None:
        kept = tuple(rung[-1] for rung in _ladder(light) if self._beats(rung, rung[:-1]))
        graph, compiler = (
            self._fastest(light, self._candidates.graphs),
            self._fastest(light, self._candidates.compilers),
        )
        heavy = self._fastest(light, (*graph, *compiler))
        base = (*kept, *heavy)
        # Where the host held the step back, a faster kernel shows only now, and so does a graph after compiling.
        extras = [part for part in light if part not in kept][:MOST_PUT_BACK] if heavy else []
        if heavy and compiler and not any(map(self._candidates.makes_graphs, compiler)):
            others = compiler if heavy == graph else self._candidates.graphs
            extras += [part for part in others if self._passes((*light, part))]
        if base == light[: len(kept)] + heavy and not extras and base in self._races:
            return self._prefer(base)
        if not base or not self._has_time():
            return None
        self._progress.say("Racing the parts that gained, and trying the others on top of them")
        unmeasured = [rung for rung in _ladder(base) if rung not in self._races]
        self._race(self._start([base, *unmeasured, *((*base, extra) for extra in extras)]))
        winners = tuple(extra for extra in extras if self._beats((*base, extra), base))
        if len(winners) > 1 and self._has_time():
            self._race(self._start(_ladder((*base, *winners))[len(base) :]))
            winners = tuple(
                rung[-1] for rung in _ladder((*base, *winners))[len(base) :] if self._beats(rung, rung[:-1])
            )
        choices = [(*base, *winners), (*base, *self._fastest(base, extras))]
        self._prefer(next(filter(self._passes, choices), base))
        return None

    def _lossy_round(self) -> None:
        lossy, exact = self._candidates.lossy, self._best
        self._progress.say(f"Trying a lower precision: {', '.join(names_of(lossy))}")
        self._race(self._start([*((part,) for part in lossy), *((*exact, part) for part in lossy)]))
        # Alone, its error is not mixed with that of other random numbers.
        for part in lossy:
            alone, together = self._races.get((part,)), self._races.get((*exact, part))
            if alone and together and together.new.step_ns and "NaN" not in together.check.reason:
                together.check = alone.check
        self._take((*exact, *self._fastest(exact, lossy)))

    def run(self) -> None:
        """Take the script's inventory, and search until all is tried or the time is up."""
        self._progress.say("Watching one step, for the places to edit")
        inventory = surveying.inventory_of(self._script, self._plan.stepping, self._step.on_gpu)
        situation = situation_of(self._step, is_a_script=True, has_long=self._request.seconds >= LONG_SECONDS)
        self._candidates = Candidates(
            self._request.remedies, situation, self._step, inventory, self._outline.main_file
        )
        self.result.obstacles = self._candidates.obstacles
        self.result.compilers = names_of(self._candidates.compilers)
        tries_lossy = self._request.lowers_precision and self._candidates.lossy
        if tries_lossy:
            self._deadline = self._progress.began + EXACT_SHARE * (self._end - self._progress.began)
        light = tuple(self._candidates.light)
        if exact := names_of([*light, *self._candidates.graphs, *self._candidates.compilers]):
            self._progress.say(f"Trying {', '.join(exact)}")
            self._later_rounds(self._first_round(light))
        self._deadline = self._end
        if tries_lossy and self._has_time():
            self._lossy_round()
        elif self._candidates.lossy and not tries_lossy:
            listed = " and ".join(names_of(self._candidates.lossy))
            self.result.advice.append(f"--lower-precision also tries {listed}, and gives their error.")


def _in_brief(race: ScriptRace) -> str:
    if not race.check.passes or not race.speedup:
        return f"{race.check.outcome}, {race.check.reason}"
    return f"{race.speedup.ratio:.2f}x"


def _advice(step: Step) -> list[str]:
    """Say what could help but would change the computation."""
    is_launch_bound = kinds.LAUNCH_BOUND in situation_of(step).kinds
    if not (is_launch_bound and step.peak_bytes and step.free_bytes):
        return []
    return [
        f"The GPU waits for launches, so a larger batch would cost little more time. The script takes "
        f"{amount(step.peak_bytes)} at its peak, and {amount(step.free_bytes)} more is free."
    ]


def search(script: Script, step: Step, outline: Outline, request: Request, progress: Progress) -> Search:
    """Find the best diff for a script that has been profiled. On Ctrl-C, return the best so far."""
    with Arena(outline) as arena:
        searcher = Searcher(script, step, outline, request, arena, progress)
        try:
            searcher.run()
        except KeyboardInterrupt:
            searcher.result.notes.append(INTERRUPTED)
    searcher.result.seconds = time.monotonic() - progress.began
    return searcher.result
