"""Test the stopwatch against kernels of known length: `python benchmarks/stopwatch.py RESULT.json`.

Needs an NVIDIA GPU, CuPy and Triton. Exits with 1 if a target in docs/measuring.md is missed.
"""

import json
import statistics
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

import cupy
import numpy as np
import torch
import triton.testing
from cupyx.profiler import benchmark
from torch.utils.benchmark import Timer

import slowcase as sc
from slowcase.gpu.machine import this_machine

LENGTHS_US = [2, 5, 20, 100, 1000]
RACES = 200

# The targets.
MOST_ERROR_US = 0.8  # plus MOST_ERROR_SHARE of the true time
MOST_ERROR_SHARE = 0.005
MOST_FALSE_ALARMS = 16  # in the races between equals
LEAST_POWER = 0.9  # the share of the races that must find a gap of 2%

SPIN = cupy.RawKernel(
    r"""extern "C" __global__ void spin(long long nanoseconds) {
        long long start, now;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
        do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
        while (now - start < nanoseconds);
    }""",
    "spin",
)


def spin(microseconds: float, token: torch.Tensor) -> torch.Tensor:
    """Launch a kernel that only waits, and return `token` so that a race has something to check."""
    SPIN((1,), (1,), (np.int64(microseconds * 1000),))
    return token


def fresh_token() -> torch.Tensor:
    """Return a small random tensor for `spin`."""
    return torch.rand(64, device="cuda")


def readings(microseconds: float) -> dict[str, float]:
    """Return what each timer reads, in microseconds, for a kernel of this length."""
    call = partial(spin, microseconds, fresh_token())

    def ours(**options: Any) -> float:
        table = sc.race({"spin": partial(spin, microseconds)}, fresh_token, budget=0.2, **options).table
        assert table.timer[0] == options["timer"]
        return float(table.time_us[0])

    return {
        "slowcase": ours(timer="trace"),
        "slowcase, events": ours(timer="events"),
        "do_bench": 1e3 * triton.testing.do_bench(call, return_mode="median"),
        "cupyx": 1e6 * statistics.median(benchmark(call, n_repeat=200, name="spin").gpu_times[0].tolist()),
        "torch Timer": 1e6 * Timer("call()", globals={"call": call}).blocked_autorange().median,
    }


def verdicts(
    first: Callable[..., Any], second: Callable[..., Any], inputs: Callable[..., Any]
) -> dict[str, int]:
    """Race the two functions many times, and count the verdicts.

    Each case is a race of its own: new inputs, checks, warm-up and stopping rule.
    """
    result = sc.race({"first": first, "second": second}, inputs, {"trial": range(RACES)}, budget=0.05)
    speedups = [result.speedup("first", over="second", trial=trial) for trial in range(RACES)]
    counts: dict[str, int] = dict(Counter(speedup.verdict for speedup in speedups))
    return counts | {"interval excludes 1": sum(not speedup.low <= 1 <= speedup.high for speedup in speedups)}


def main(path: Path) -> int:
    """Take the readings and run the races, write them to `path`, and return the exit status."""
    times = {length: readings(length) for length in LENGTHS_US}
    races = {
        "100 us spin against itself": verdicts(partial(spin, 100), partial(spin, 100), fresh_token),
        "16 MB torch.neg against itself": verdicts(
            torch.neg, torch.neg, lambda: torch.rand(1 << 22, device="cuda")
        ),
        "100 us spin against 102 us": verdicts(partial(spin, 100), partial(spin, 102), fresh_token),
    }
    result = {"machine": asdict(this_machine()), "date": str(date.today()), "times_us": times, "races": races}
    path.write_text(json.dumps(result, indent=1) + "\n")
    print(json.dumps(times), json.dumps(races), sep="\n")
    *equal, unequal = races.values()
    met = {
        "accuracy": all(
            abs(row["slowcase"] - true) <= MOST_ERROR_US + MOST_ERROR_SHARE * true
            for true, row in times.items()
        ),
        "false alarms": all(
            counts.get("faster", 0) + counts.get("slower", 0) <= MOST_FALSE_ALARMS for counts in equal
        ),
        "power": unequal.get("faster", 0) >= LEAST_POWER * RACES,
    }
    print(met)
    return 0 if all(met.values()) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
