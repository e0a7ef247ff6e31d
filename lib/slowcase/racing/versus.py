"""Race two unchanged programs. The result is plain data, which results/versus.py judges and shows."""

import platform
import re
import statistics
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from tqdm import tqdm

from slowcase.errors import MissingTool, UsageError
from slowcase.explaining import facts
from slowcase.gpu import cards, injection
from slowcase.model.measurements import Machine
from slowcase.model.trace import Activity, Trace, busy_time
from slowcase.racing.commands import MOST_OUTPUT, Command, Failed, Run, program_of
from slowcase.reading.quotes import plain
from slowcase.results import versus
from slowcase.results.versus import AFTER, GPU, KERNELS, SIDES, START_UP, WALL

LEAST_RUNS = 6  # with fewer, a median has no 95% interval
WALL_ONLY = "Only the wall clock was timed, since {}."


class Runner:
    """One command, and what its runs gave."""

    def __init__(self, name: str, command: Command, compared: re.Pattern[str] | None) -> None:
        self.name, self.command, self._compared = name, command, compared
        self.times: dict[str, list[int]] = {}
        self.kernels: list[dict[str, tuple[int, int]]] = []  # of each traced run: launches and nanoseconds
        self.answer: list[str] | None = None
        self.notes: dict[str, None] = {}
        self.has_failed = self.lost_records = False
        self.last: Run

    def _check(self, output: bytes) -> None:
        if not self._compared:
            return
        if len(output) > MOST_OUTPUT:
            raise UsageError(
                f"{self.name} writes over {MOST_OUTPUT >> 20} MiB, which is too much to compare."
            )
        lines = [
            line
            for line in output.decode(errors="backslashreplace").splitlines()
            if self._compared.search(line)
        ]
        if self.answer is not None and lines != self.answer:
            raise UsageError(
                f"{self.name}'s output differs from run to run: {_difference(self.answer, lines)}. "
                "Give --same-output a pattern for the lines that should not."
            )
        self.answer = lines

    def run(self, is_traced: bool) -> Run:
        try:
            run = self.command.traced() if is_traced else self.command.run()
        except Failed:
            self.has_failed = True
            raise
        self._check(run.output)
        if run.left_processes:
            self.notes[
                f"{self.name} left processes running, which were stopped. Their work is not timed."
            ] = None
        if run.traced.problem:
            self.lost_records = True
            self.notes[f"{self.name}'s trace is incomplete: {run.traced.problem}."] = None
        if is_traced:
            self.last = run
        return run

    def sample(self, is_traced: bool) -> None:
        run = self.run(is_traced)
        if run.traced.problem:
            return
        for row, ns in (_gpu_times(run) if is_traced else {WALL: run.wall_ns}).items():
            self.times.setdefault(row, []).append(max(1, ns))
        if is_traced:
            counts, times = Counter[str](), Counter[str]()
            for kernel in _kernels(run.traced.trace):
                counts[kernel.name] += 1
                times[kernel.name] += kernel.end - kernel.start
            self.kernels.append({name: (counts[name], times[name]) for name in counts})


def _difference(one: Sequence[str], other: Sequence[str]) -> str:
    pair = next(((a, b) for a, b in zip(one, other, strict=False) if a != b), None)
    if not pair:
        return f"{len(one)} lines against {len(other)}"
    return f"{plain(pair[0][:100])!r} against {plain(pair[1][:100])!r}"


def _kernels(trace: Trace) -> list[Activity]:
    return [activity for activity in trace.activities if activity.kind == "kernel"]


def _gpu_times(run: Run) -> dict[str, int]:
    if not (activities := run.traced.trace.activities):
        raise UsageError("A command used the GPU in some of its runs, and not in others.")
    first, last = min(work.start for work in activities), max(work.end for work in activities)
    kernels = busy_time(_kernels(run.traced.trace))
    return {START_UP: first - run.began_ns, AFTER: last - first, GPU: busy_time(activities), KERNELS: kernels}


def _why_untraced() -> str:
    if not any(card.identity != "amd" for card in cards.visible()):
        return "there is no NVIDIA GPU"
    try:
        injection.library()
    except MissingTool as error:
        return str(error)
    return ""


def _why_incomplete(runners: Sequence[Runner]) -> str:
    """Say who has lost records, if anyone. Its GPU times would be too short, and so are not used."""
    return next((f"{runner.name} cannot be traced" for runner in runners if runner.lost_records), "")


def _warm_up(runners: Sequence[Runner]) -> str:
    """Run each once, since a first run may compile or read from disk. Returns why they cannot be traced."""
    reason = _why_untraced()
    runs = [runner.run(is_traced=not reason) for runner in runners]
    idle = [runner.name for runner, run in zip(runners, runs, strict=True) if not _kernels(run.traced.trace)]
    return reason or _why_incomplete(runners) or (f"{idle[-1]} ran no kernel" if idle else "")


def _take_turns(runners: Sequence[Runner], rounds: int, untraced: str) -> str:
    """Sample both, in an order that alternates. Returns why only the wall clock counts, if so."""
    for number in tqdm(range(rounds), unit="round", delay=5, leave=False, file=sys.stderr):
        for is_traced in (False,) if untraced else (False, True):
            for runner in runners[:: -1 if number % 2 else 1]:
                runner.sample(is_traced)
        untraced = untraced or _why_incomplete(runners)
    if untraced:
        for runner in runners:
            runner.times, runner.kernels = {WALL: runner.times[WALL]}, []
    return untraced


def _evidence(runners: Sequence[Runner], look_inside: bool) -> dict[str, Any]:
    traces = [runner.last.traced.trace for runner in runners]
    copies = [Counter((a.name, a.bytes) for a in trace.activities if a.kind != "kernel") for trace in traces]
    profiles, are_alike = [], copies[0] == copies[1]  # then they hold only noise
    for runner, trace in zip(runners, traces, strict=True):
        trace = replace(trace, activities=_kernels(trace) if are_alike else trace.activities).after_start_up()
        inspect = partial(
            runner.command.look_inside, arch=str(runner.last.traced.card and runner.last.traced.card.arch)
        )
        profiles.append(facts.from_trace(trace, inspect) if look_inside else facts.from_trace(trace))
    return {
        "profiles": profiles,
        "limits": runners[0].last.traced.limits,
        "row": KERNELS if are_alike else GPU,
    }


def _kernel_samples(runner: Runner) -> dict[str, dict[str, Any]]:
    names = dict.fromkeys(name for run in runner.kernels for name in run)
    samples = {name: [run.get(name, (0, 1)) for run in runner.kernels] for name in names}
    return {
        name: {"launches": statistics.median_high(count for count, _ in runs), "ns": [ns for _, ns in runs]}
        for name, runs in samples.items()
    }


def measure(
    lines: Sequence[str],
    runs: int = LEAST_RUNS,
    timeout: float = 600,
    same_output: str | None = None,
    titles: Sequence[str] | None = None,
) -> Any:
    """Race two shell lines. Raises if the first fails, which leaves nothing to hold the second against.

    The result may be saved and passed on. So it calls the commands by their `titles`, or else by their
    programs' names, and what they print goes only to standard error.
    """
    if not all(map(str.strip, lines)):
        raise UsageError("A command is empty.")
    compared = None if same_output is None else re.compile(same_output)
    a, b = runners = [
        Runner(name, Command(line, timeout), compared) for name, line in zip(SIDES, lines, strict=True)
    ]
    machine = Machine(f"{platform.machine()} CPU", {})
    found: dict[str, Any] = {
        "commands": list(map(plain, titles or [program_of(line).name for line in lines])),
        "status": "ok",
        "reason": "",
        "evidence": None,
    }
    try:
        untraced = _warm_up(runners)
        if compared and not a.answer:
            raise UsageError("--same-output has nothing to compare: no line of A's output matches.")
        if a.answer == b.answer:
            untraced = _take_turns(runners, runs, untraced)
        else:
            print(f"The outputs differ: {_difference(a.answer or [], b.answer or [])}", file=sys.stderr)
            found |= {"status": "wrong", "reason": "has another output"}
    except Failed as error:
        if a.has_failed:
            raise UsageError(f"A {error}") from None
        if error.last_words:
            print(f"B {error}", file=sys.stderr)
        found, untraced = found | {"status": "failed", "reason": error.how}, ""
    notes = [WALL_ONLY.format(untraced)] if untraced else []
    is_whole = found["status"] == "ok"
    found["times"] = [runner.times if is_whole else {} for runner in runners]
    found["kernels"] = [_kernel_samples(runner) if is_whole else {} for runner in runners]
    if is_whole and not untraced:
        machine = a.last.traced.card or machine
        found["evidence"] = _evidence(runners, look_inside=versus.differ_in(found["times"], KERNELS))
    checked = (
        "Their outputs are the same." if compared else "Their answers were not checked: see --same-output."
    )
    return found | {"machine": asdict(machine), "notes": [*notes, *a.notes, *b.notes, *[checked] * is_whole]}
