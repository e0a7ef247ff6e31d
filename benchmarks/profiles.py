"""Test `sc.profile`: `python benchmarks/profiles.py RESULT.json [planted] [models] [verify] [MODEL...]`.

Needs a GPU. Each part adds its rows to the file. Exits with 1 if a row misses its target.
"""

import json
import math
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import models
import parts
import planted
import torch
from parts import Row

import slowcase as sc
from slowcase.gpu import tracer

Step = Callable[[], Any]
PROGRAMS = models.MODELS | models.HOST_BOUND

# The targets.
MOST_CLEAN_SHARE = 0.1  # of the wall time, that a finding may claim in a program with no fault
BUSY_TOLERANCE = 0.01
WALL_TOLERANCE = 0.05
LEAST_TIED_SHARE = 0.95  # of the operators' time, that has both an operator's name and a line
MOST_SECONDS = 20  # that a profile may take

LEAST_PLAIN_CALLS = 5


def plain_wall_us(step: Step) -> float:
    """Return the step's median wall time by a plain clock, over at least a second."""
    times = list[float]()
    end = time.perf_counter() + 1
    while len(times) < LEAST_PLAIN_CALLS or time.perf_counter() < end:
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append(1e6 * (time.perf_counter() - start))
    return statistics.median(times)


def torchs_busy_us(step: Step) -> float:
    """Return the GPU's mean busy time in two steps, by torch's own table."""
    time.sleep(1)  # a profile traces a card that has rested, and not one at its power limit
    with torch.profiler.profile() as profiler:
        for _ in range(2):
            step()
            torch.cuda.synchronize()
    on_gpu = [
        event
        for event in profiler.events()
        if event.device_type.name == "CUDA" and not event.is_user_annotation
    ]
    tracer.record(lambda: None)  # detaches CUPTI, which would slow the next model's host
    return float(sum(event.device_time_total for event in on_gpu)) / 2


def shares(profile: Any) -> list[tuple[str, float]]:
    """Return the kind of each finding, with its share of the wall time."""
    return [(finding.kind, round(finding.us / profile.wall_us, 3)) for finding in profile.findings]


def fault(kind: str) -> Row:
    """Profile the program with this planted fault, which must be the first finding."""
    profile = sc.profile(planted.FAULTS[kind]())
    findings = shares(profile)
    return {"findings": findings, "idle_us": profile.idle, "met": bool(findings) and findings[0][0] == kind}


def clean(make: Callable[[], Step]) -> Row:
    """Profile a program with no fault, which must have no large finding."""
    findings = shares(sc.profile(make()))
    return {"findings": findings, "met": all(share <= MOST_CLEAN_SHARE for _, share in findings)}


def model(name: str) -> Row:
    """Profile a model, and hold the profile's times against a plain clock and torch's own table."""
    step = PROGRAMS[name]()
    start = time.perf_counter()
    profile = sc.profile(step)
    seconds = time.perf_counter() - start
    operators = profile.operators
    is_tied = operators.operator.str.contains("::") & (operators["where"] != "")
    row: Row = {
        "seconds": seconds,
        "wall_us": profile.wall_us,
        "plain_wall_us": plain_wall_us(step),
        "busy_us": profile.busy_us,
        "torchs_busy_us": torchs_busy_us(step),
        "floor_us": profile.floor_us,
        "tied": float(operators.total_us[is_tied].sum() / operators.total_us.sum()),
        "modelled": float(operators.total_us[operators.floor_us.notna()].sum() / operators.total_us.sum()),
        "findings": shares(profile),
    }
    busy = profile.busy_us / row["torchs_busy_us"]
    wall = profile.wall_us / row["plain_wall_us"]
    is_accurate = abs(busy - 1) <= BUSY_TOLERANCE and abs(wall - 1) <= WALL_TOLERANCE
    return row | {"met": is_accurate and row["tied"] >= LEAST_TIED_SHARE and seconds <= MOST_SECONDS}


def verified(name: str) -> Row:
    """Verify a model's remedies. The best that keeps its precision must gain as much as torch.compile."""
    table = sc.profile(PROGRAMS[name]()).verify().table.drop(columns=["lines", "once_s"])
    exact = table[~table.lowers_precision].set_index("remedy").measured.dropna()
    compiled = exact.get("torch.compile", math.nan)
    best = max([1.0, *exact])
    return {
        "torch.compile": compiled,
        "best": best,
        "met": bool(best >= compiled),
        "remedies": json.loads(table.to_json(orient="records")),
    }


def main(path: Path, *words: str) -> int:
    """Run the parts and the models that `words` names, or all, and return the exit status."""
    names = [word for word in words if word in PROGRAMS] or list(PROGRAMS)
    every: dict[str, parts.Part] = {
        "planted": {kind: partial(fault, kind) for kind in planted.FAULTS}
        | {make.__name__: partial(clean, make) for make in planted.CLEAN},
        "models": {name: partial(model, name) for name in names},
        "verify": {name: partial(verified, name) for name in names},
    }
    return parts.run(path, every, words)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), *sys.argv[2:]) if len(sys.argv) > 1 else __doc__)
