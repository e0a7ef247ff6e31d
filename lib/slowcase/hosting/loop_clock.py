"""Time a running script's loops, and tell where each of its training steps ends."""

import linecache
import math
import re
import statistics
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch.optim import Optimizer

from slowcase.gpu import devices, machine, torch_internals
from slowcase.hosting import memory
from slowcase.hosting.loops import Listener, Place
from slowcase.hosting.outline import FEWEST_TURNS, NEARLY_ALL, SHORT_EPOCH_SECONDS, Loop, Outline
from slowcase.hosting.training import Hooks

MOST_KEPT = 512  # of the latest turns of a loop
HOT_SECONDS = 50e-6  # a turn or a whole loop this short would be slowed by being timed
TURNS_TO_JUDGE = 8  # before a loop is taken to be hot
# How long an outline follows steady training, or with none so far, one loop, which may only prepare the data.
TRAINING_SECONDS, LOOP_SECONDS = 3.0, 15.0
PREPARING_SECONDS = 120.0  # the same, where that looks likely
TRAINING_CALLS = re.compile(r"\.(backward|fit|train)\(")
LEAST_SHARE = 0.01  # of the time of the loop round it, for a loop to be listed


@dataclass
class Turn:
    """One turn of a loop."""

    began: float
    disturbances: int  # how many there had been when it began
    seconds: float = 0
    training_steps: int = 0
    inner_ns: Counter[Place] = field(default_factory=Counter)
    is_steady: bool = False


@dataclass
class Visit:
    """A loop that is running."""

    place: Place
    began: float
    turn: Turn
    turns: int = 1
    warm_since: float = math.inf  # the end of its first turn
    trains: bool = False
    is_hot: bool = False  # so that its turns are no longer reported


@dataclass
class Record:
    """All the visits to one loop."""

    is_outermost: bool
    turns: int = 0
    visits: int = 0
    seconds: float = 0
    latest: deque[Turn] = field(default_factory=lambda: deque(maxlen=MOST_KEPT))

    def usual_turns(self) -> list[Turn]:
        """Return the latest turns that neither warming up nor watching has slowed, or else all of them."""
        return [turn for turn in self.latest if turn.is_steady] or list(self.latest)


def _may_be_preparing(visit: Visit, now: float) -> bool:
    """Say whether a long loop may only make the data: it leaves the GPU unused, or training follows it."""
    if now - visit.warm_since > PREPARING_SECONDS:
        return False
    leaves_the_gpu_unused = not torch.cuda.is_initialized() and torch.cuda.device_count() > 0
    return leaves_the_gpu_unused or _trains_after(visit.place)


@cache
def _trains_after(place: Place) -> bool:
    return any(map(TRAINING_CALLS.search, linecache.getlines(place.path)[place.last_line :]))


class Repeats:
    """The times from each occurrence of something to the next. The first two are its warm-up."""

    def __init__(self) -> None:
        self.steady_count = 0
        self.steady_seconds = 0.0
        self._latest: deque[float] = deque(maxlen=MOST_KEPT)
        self._count = 0
        self._last_at = 0.0
        self._last_stamp: int | None = None

    def add(self, stamp: int | None) -> bool:
        """Count one now, and say whether the time since the last is steady, as two equal stamps show."""
        now = time.perf_counter()
        is_steady = self._count >= 2 and stamp is not None and stamp == self._last_stamp
        if self._count:
            self._latest.append(now - self._last_at)
        if is_steady:
            self.steady_count += 1
            self.steady_seconds += now - self._last_at
        self._count, self._last_at, self._last_stamp = self._count + 1, now, stamp
        return is_steady

    @property
    def usual_seconds(self) -> float:
        """The median time between two."""
        return statistics.median(self._latest or [0])


class LoopClock(Listener, Hooks):
    """Follows which loops are running. A training step ends with the turn in which an optimizer stepped.

    `on_enough` is called once the run has shown enough for an outline.
    """

    def __init__(self, on_enough: Callable[[], None] | None = None) -> None:
        Hooks.__init__(self)
        self._on_enough = on_enough
        self.training_steps = 0
        self.is_disturbed = False  # by a profiler
        self._disturbances = 0
        self._visits: list[Visit] = []
        self._records: dict[Place, Record] = {}
        self._stepped: set[int] = set()  # the optimizers of the training step that is under way
        self._steps = Repeats()
        self._fetches = Repeats()  # of a batch from a DataLoader
        self._second_steps_batches = self._epoch_steps = 0
        self._loading_seconds = 0.0  # within those that are steady

    def is_compiling(self) -> bool:
        return torch.compiler.is_compiling()

    def after_training_step(self, place: Place | None) -> None:
        """Take note that a training step has ended, with a turn of that loop or inside a framework's."""

    def set_disturbed(self, is_disturbed: bool) -> None:
        """Say whether something slows the script from now on, so that those turns' times are left out."""
        self._disturbances += int(is_disturbed or self.is_disturbed)
        self.is_disturbed = is_disturbed

    def end_training_step(self, place: Place | None = None) -> None:
        """End the training step that is under way, if one is."""
        if not self._stepped:
            return
        self._stepped.clear()
        self.training_steps += 1
        self._steps.add(self._stamp())
        for visit in self._visits:
            visit.turn.training_steps += 1
        self.after_training_step(place)
        if self._on_enough and self._has_seen_enough_training():
            self._on_enough()

    def _stamp(self) -> int | None:
        """Return a number that is the same at two moments only if nothing has disturbed the time between."""
        return None if self.is_disturbed else self._disturbances

    def _has_seen_enough_training(self) -> bool:
        steps = self._steps
        has_short_epochs = 0 < self._epoch_steps * steps.usual_seconds <= SHORT_EPOCH_SECONDS
        wanted_seconds = 2 * SHORT_EPOCH_SECONDS if has_short_epochs else TRAINING_SECONDS
        if steps.steady_seconds < wanted_seconds or steps.steady_count < FEWEST_TURNS:
            return False
        # Where much of the time is between the usual steps, it takes several turns of an outer loop to tell.
        is_uneven = steps.steady_count * steps.usual_seconds < NEARLY_ALL * steps.steady_seconds
        needs_turns = is_uneven and len(self._visits) > 1 and self._visits[0].turns <= 2 * FEWEST_TURNS
        return not needs_turns or steps.steady_seconds > LOOP_SECONDS

    def _fetched(self, fetch: Callable[[], Any]) -> Any:
        began = time.perf_counter()
        batch = fetch()
        if self.training_steps == 1:  # so in the second step, for its own batches
            self._second_steps_batches += 1
            self._epoch_steps = math.ceil(torch_internals.epoch_length(fetch) / self._second_steps_batches)
        if self.is_the_main_thread() and self._fetches.add(self._stamp()):
            self._loading_seconds += time.perf_counter() - began
        return batch

    def timing_loaders(self) -> AbstractContextManager[None]:
        """Return a context in which the time that DataLoaders take is counted, for the outline."""
        return torch_internals.fetching_batches_through(self._fetched, only_from_workers=False)

    def before_optimizer(self, optimizer: Optimizer) -> None:
        if id(optimizer) in self._stepped:  # a framework's loop runs inside the user's
            self.end_training_step()

    def after_optimizer(self, optimizer: Optimizer) -> None:
        self._stepped.add(id(optimizer))
        self._leave_abandoned_loops()
        for visit in self._visits:
            visit.trains = True
        if not self._visits:
            self.end_training_step()

    def _end_turn(self, visit: Visit, now: float) -> None:
        record, turn = self._records[visit.place], visit.turn
        turn.seconds = now - turn.began
        is_undisturbed = turn.disturbances == self._disturbances and not self.is_disturbed
        turn.is_steady = bool(record.turns) and is_undisturbed
        record.turns += 1
        if not visit.is_hot:
            record.latest.append(turn)

    def _leave(self, now: float | None) -> Record:
        """End the innermost visit. With no time given, it was left unannounced, in its latest turn."""
        visit = self._visits.pop()
        record = self._records[visit.place]
        if now is None:
            now = visit.turn.began
        else:
            self._end_turn(visit, now)
        record.visits += 1
        record.seconds += now - visit.began
        if self._visits:
            self._visits[-1].turn.inner_ns[visit.place] += int(1e9 * (now - visit.began))
        return record

    def _leave_abandoned_loops(self) -> None:
        while self._visits and not self._visits[-1].place.running_frame():
            self._leave(None)

    def _enter(self, place: Place, now: float) -> None:
        self._leave_abandoned_loops()
        self._records.setdefault(place, Record(is_outermost=not self._visits))
        self._visits.append(Visit(place, now, Turn(now, self._disturbances)))

    def tick(self, place: Place, is_last: bool = False) -> bool:
        if not self.can_act():
            return True
        now = time.perf_counter()
        visit = next((visit for visit in self._visits if visit.place == place), None)
        if not visit:
            if not is_last:
                self._enter(place, now)
            return True
        while self._visits[-1] is not visit:
            self._leave(None)
        if visit.trains:
            self.end_training_step(place)
        if is_last:
            record = self._leave(now)
            is_hot = record.visits >= TURNS_TO_JUDGE and record.seconds < HOT_SECONDS * record.visits
            return visit.trains or not is_hot
        self._end_turn(visit, now)
        visit.turn, visit.turns = Turn(now, self._disturbances), visit.turns + 1
        is_short = visit.turns > TURNS_TO_JUDGE and now - visit.began < HOT_SECONDS * visit.turns
        visit.is_hot = is_short and not visit.trains
        if visit.turns == 2:
            visit.warm_since = now
        is_long_enough = visit.turns >= 2 * FEWEST_TURNS and now - visit.warm_since > LOOP_SECONDS
        if (
            self._on_enough
            and is_long_enough
            and not self.training_steps
            and not _may_be_preparing(visit, now)
        ):
            self._on_enough()
        return not visit.is_hot

    def _loop(self, place: Place, seconds: float, outer: tuple[Place, ...]) -> Loop:
        """Sum up a loop that took that long, and share its time among the loops inside it."""
        record = self._records[place]
        turns = record.usual_turns()
        whole = 1e9 * sum(turn.seconds for turn in turns)
        counts = [turn.training_steps for turn in turns] or [0]
        steps = statistics.median_high(counts) if min(counts) else statistics.fmean(counts)
        inner_ns = sum((turn.inner_ns for turn in turns), Counter[Place]())
        inner = [
            self._loop(other, seconds * part / whole, (*outer, place))
            for other, part in inner_ns.most_common()
            if part >= LEAST_SHARE * whole and other not in outer
        ]
        return Loop(place, record.turns, seconds, steps, inner)

    def _steady_seconds(self, record: Record) -> float:
        turns = record.usual_turns()
        if not turns:
            return record.seconds
        return min(record.seconds, record.turns * statistics.fmean(turn.seconds for turn in turns))

    def outline(self, main_file: str, has_ended: bool) -> Outline:
        """End all the loops, and return what they showed."""
        self.set_disturbed(True)  # so that a turn which is cut short does not pass for a whole one
        while self._visits:
            self._leave(None if has_ended else time.perf_counter())
        loops = [
            self._loop(place, self._steady_seconds(record), ())
            for place, record in self._records.items()
            if record.is_outermost
        ]
        loops.sort(key=lambda loop: -loop.seconds)
        loops = [
            loop for loop in loops if loop.training_steps or loop.seconds >= LEAST_SHARE * loops[0].seconds
        ]
        outline = Outline(main_file, has_ended, loops, self.training_steps, host_bytes=memory.peak_bytes())
        outline.training_step_seconds = self._steps.usual_seconds
        outline.loaders_steps = self._epoch_steps
        outline.loading_share = self._loading_seconds / (self._fetches.steady_seconds or math.inf)
        device = devices.fullest()
        outline.device = machine.this_cpu().name if device is None else torch.cuda.get_device_name(device)
        if device is not None:
            outline.gpu_bytes = torch.cuda.max_memory_reserved(device)
            outline.free_gpu_bytes = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        return outline
