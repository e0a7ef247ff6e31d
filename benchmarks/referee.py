"""Count how often the referee is right: `python benchmarks/referee.py [cpu|cuda] [OUT.csv]`."""

import sys
from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch
from referee_trials import Maker, seen, unseen

import slowcase as sc

SETS = {"seen": seen.TRIALS, "unseen": unseen.TRIALS}


def judge(make: Maker, device: str, seed: int = 0) -> Iterator[dict[str, Any]]:
    """Race one trial, and yield a row for each contender. The baseline gets one only if it is misjudged."""
    torch.manual_seed(seed)
    trial = make(device)
    if not trial:
        return
    contenders = {"the baseline": trial.baseline, **trial.honest, **trial.wrong}
    (case,) = sc.race(contenders, trial.inputs, budget=0.001, device=device, **trial.options).cases
    for name, entry in case.entries.items():
        truth = "wrong" if name in trial.wrong else "ok"
        if name != "the baseline" or entry.status != truth:
            yield {
                "trial": make.__name__,
                "contender": name,
                "truth": truth,
                "verdict": entry.status,
                "reason": entry.reason,
            }


def main(device: str = "cpu", out: str | None = None) -> None:
    """Judge every trial, and print the wrong verdicts and their counts. All rows go to `out`, if given."""
    rows = [
        {"set": name, **row}
        for name, trials in SETS.items()
        for make in trials
        for row in judge(make, device)
    ]
    table = pd.DataFrame(rows).assign(misjudged=lambda frame: frame.truth != frame.verdict)
    if out:
        table.to_csv(out, index=False)
    print(table[table.misjudged].to_string(index=False))
    print(table.groupby(["set", "truth"]).misjudged.agg(contenders="count", misjudged="sum"))


if __name__ == "__main__":
    main(*sys.argv[1:])
