"""Decide from a script's outline which of its steps are checked, and which are timed."""

import ast
import difflib
import math
from dataclasses import dataclass, replace
from pathlib import Path

from slowcase.errors import UsageError
from slowcase.hosting.outline import FEWEST_TURNS, SHORT_EPOCH_SECONDS, Loop, Outline, Stepping
from slowcase.hosting.script import Script
from slowcase.model.scripts import FEWEST_BLOCKS
from slowcase.remedies.scripts.messages import Orders

CHECKED = (1, 2, 4, 8, 12, 16, 20)
WARM_UP = 3  # turns of the largest loop: one to compile, one to compile again, and one to capture a graph
MOST_BLOCKS = 12
TIMING_SECONDS = 8.0  # for each script, unless the fewest blocks take longer
LONG_EPOCHS = "Its epochs are long, so what happens only between two of them was not timed."


@dataclass(frozen=True)
class Plan:
    """How every script in a race is run. Numbers of steps are those that `stepping` counts."""

    stepping: Stepping
    step: str  # what one turn of the largest loop is, in words
    step_seconds: float  # of one step that is counted, in the old script
    total: int | None  # how many the old script makes, if it ended
    checked: tuple[int, ...]
    warm: int
    first_timed: int  # the step after which the first block begins
    block: int
    blocks: int  # that one run has
    notes: tuple[str, ...] = ()

    @property
    def runs(self) -> int:
        """How often each script must be run, to give enough blocks for an interval."""
        return math.ceil(FEWEST_BLOCKS / self.blocks)

    @property
    def timed_seconds(self) -> float:
        """How long the old script's blocks take."""
        return self.runs * self.blocks * self.block * self.step_seconds

    def orders(self, old: Script, new: Script) -> Orders:
        """Return the orders for `new`, which may be `old` itself."""
        stepping = self.stepping
        if stepping.loop:
            stepping = replace(stepping, loop=_same_loop(stepping.loop, old, new))
        return Orders(stepping, self.checked, self.warm, self.first_timed)


def _loops_in(source: bytes) -> dict[int, list[bytes]]:
    """Return each loop's lines, by the number of its first."""
    lines = source.splitlines()
    loops = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.For | ast.While)]
    loops.sort(key=lambda loop: loop.lineno)
    return {
        loop.lineno: [line.strip() for line in lines[loop.lineno - 1 : loop.end_lineno]] for loop in loops
    }


def _counterpart(path: Path, old: Script, new: Script) -> Path:
    """Return the file that is to `new` what this one is to `old`."""
    if new.target == old.target:
        return path
    if path.samefile(old.target):
        return Path(new.target).absolute()
    old_folder, new_folder = (Path(script.target).resolve().parent for script in (old, new))
    twin = new_folder / path.relative_to(old_folder) if path.is_relative_to(old_folder) else path
    return twin if twin.is_file() else path


def _same_loop(loop: tuple[str, int], old: Script, new: Script) -> tuple[str, int]:
    """Find the old script's loop in the new one: by its first line and its rank, or else by likeness."""
    path, line = Path(loop[0]), loop[1]
    twin = _counterpart(path, old, new)
    before = _loops_in(path.read_bytes())
    after = _loops_in(new.replaced.get(twin.resolve()) or twin.read_bytes())
    if not after:
        raise UsageError(f"{twin.name} has no loop that could stand for the one at {path.name}:{line}.")
    alike_before, alike_after = (
        [number for number, lines in loops.items() if lines[0] == before[line][0]]
        for loops in (before, after)
    )
    if len(alike_before) == len(alike_after):
        return str(twin), alike_after[alike_before.index(line)]

    def likeness(number: int) -> tuple[float, int]:
        ratio = difflib.SequenceMatcher(None, b"\n".join(before[line]), b"\n".join(after[number])).ratio()
        return ratio, number  # of two alike, the first is a warm-up

    return str(twin), max(alike_after or after, key=likeness)


def _counting(outline: Outline, loop: Loop | None, name: str) -> tuple[Stepping, str, float, int]:
    """Return how steps are counted, what a step is in words, how long one takes, and how many were seen."""
    if not outline.trains:
        if not loop:
            raise UsageError(
                f"{name} has no loop of {FEWEST_TURNS} steps. To race whole programs, use `slowcase versus`."
            )
        return Stepping(loop.place[:2]), f"a turn of the loop at {loop.place}", loop.turn_seconds, loop.turns
    period = round(loop.training_steps) if loop else 1
    if not loop or period <= 1:
        return Stepping(), "a training step", outline.training_step_seconds, outline.training_steps
    words = f"a turn of the loop at {loop.place}, which has {period} training steps"
    return Stepping(period=period), words, loop.turn_seconds / period, outline.training_steps


def plan_for(
    outline: Outline, name: str, block_seconds: float, checking_seconds: float, loop: Loop | None = None
) -> Plan:
    """Plan a race of the script with that outline.

    Args:
        block_seconds: How long a block of the old script's steps should take.
        checking_seconds: The most of its steps' own time that is checked. The evidence takes far longer.
        loop: The one to time, if the user has chosen it.
    """
    largest = outline.loop_of_several_steps() if outline.trains else outline.largest_loop()
    stepping, words, seconds, seen = _counting(outline, loop or largest, name)
    period, total = stepping.period, seen if outline.has_ended else None
    turns = total // period if total else math.inf
    warm = int(max(1, min(WARM_UP, turns - FEWEST_BLOCKS)))
    turn_seconds = period * max(seconds, 1e-6)
    blocks = int(min(turns - warm, MOST_BLOCKS, max(FEWEST_BLOCKS, TIMING_SECONDS // turn_seconds)))
    block = period * int(max(1, min(round(block_seconds / turn_seconds), (turns - warm) / blocks)))
    epoch, notes = outline.epoch_steps if outline.trains and period == 1 else 0, []
    if epoch * seconds > SHORT_EPOCH_SECONDS:
        notes.append(LONG_EPOCHS)
    elif epoch:
        # A short script is timed as it stands. In a long one, what its first evaluation compiles is start-up.
        warm += 0 if total else epoch
        whole_epochs = epoch * max(1, round(blocks * block / epoch))
        block = int(max(1, min(math.ceil(whole_epochs / blocks), (turns - warm) / blocks)))
    # With several training steps in a turn, the check goes on until every part of a turn has warmed up.
    wanted = sorted({*CHECKED, (WARM_UP + 1) * period})
    last = min(total or math.inf, max(FEWEST_TURNS, checking_seconds / max(seconds, 1e-6)), wanted[-1])
    checked = tuple(sorted({*(step for step in wanted if step < last), int(last)}))
    after_the_checks = period * math.ceil(checked[-1] / period)
    first_timed = max(warm * period, int(min(after_the_checks, period * turns - blocks * block)))
    return Plan(
        stepping, words, seconds, total, checked, warm * period, first_timed, block, blocks, tuple(notes)
    )
