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


def plain_wall_us(step: Step) -> float:
    times, end = list[float](), time.perf_counter() + 1
    while len(times) < 5 or time.perf_counter() < end:
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append(1e6 * (time.perf_counter() - start))
    return statistics.median(times)


def torchs_busy_us(step: Step) -> float:
    """The mean of two steps, by torch's own table."""
    time.sleep(1)  # a profile traces a card that has rested, and not one at its power limit
    with torch.profiler.profile() as profile:
        for _ in range(2):
            step()
            torch.cuda.synchronize()
    on_gpu = [
        event
        for event in profile.events()
        if event.device_type.name == "CUDA" and not event.is_user_annotation
    ]
    tracer.record(lambda: None)  # detaches CUPTI, which would slow the next model's host
    return float(sum(event.device_time_total for event in on_gpu)) / 2


def shares(profile: Any) -> list[tuple[str, float]]:
    return [(finding.kind, round(finding.us / profile.wall_us, 3)) for finding in profile.findings]


def fault(kind: str) -> Row:
    found = shares(profile := sc.profile(planted.FAULTS[kind]()))
    return {"findings": found, "idle_us": profile.idle, "met": bool(found) and found[0][0] == kind}


def clean(make: Callable[[], Step]) -> Row:
    found = shares(sc.profile(make()))
    return {"findings": found, "met": all(share <= 0.1 for _, share in found)}


def model(name: str) -> Row:
    step, start = PROGRAMS[name](), time.perf_counter()
    profile = sc.profile(step)
    seconds, operators = time.perf_counter() - start, profile.operators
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
    busy, wall = profile.busy_us / row["torchs_busy_us"], profile.wall_us / row["plain_wall_us"]
    return row | {
        "met": abs(busy - 1) <= 0.01 and abs(wall - 1) <= 0.05 and row["tied"] >= 0.95 and seconds <= 20
    }


def verified(name: str) -> Row:
    table = sc.profile(PROGRAMS[name]()).verify().table.drop(columns=["lines", "once_s"])
    exact = table[~table.lowers_precision].set_index("remedy").measured.dropna()
    compiled, best = exact.get("torch.compile", math.nan), max([1.0, *exact])
    return {
        "torch.compile": compiled,
        "best": best,
        "met": bool(best >= compiled),
        "remedies": json.loads(table.to_json(orient="records")),
    }


def main(path: Path, *words: str) -> int:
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
