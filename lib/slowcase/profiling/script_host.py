"""Run a script as Python would, and write its Step: `python -m` this, OUT WALL_NS SCRIPT [ARGUMENTS].

With a WALL_NS of 0 it looks for steady steps. If there are none, it writes the wall time for a second run.
"""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import Any

from slowcase.errors import counted
from slowcase.model.step import Step


def _run(script: str, hooks: dict[str, Callable[..., Any]]) -> None:
    from slowcase.profiling import loops

    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(hooks, __file__=script)
    try:
        exec(loops.compile_reporting(Path(script).read_bytes(), script), vars(module))
    except SystemExit as end:
        if end.code:
            raise


def _by_steps(script: str, began: float) -> dict[str, Any]:
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from slowcase.profiling import loops, steps

    finder, notes, start = steps.StepFinder(), [], time.perf_counter()
    register_optimizer_step_post_hook(finder.after_optimizer)
    hooks = {
        loops.TICK: finder.tick,
        loops.LEAVE: finder.leave,
        loops.IS_COMPILING: torch.compiler.is_compiling,
    }
    try:
        with finder.loaders.running():
            _run(script, hooks)  # type: ignore[arg-type]
    except steps.Enough:
        notes.append(f"The script was stopped after {steps.ENOUGH_SECONDS:.0f} s of steps.")
    finally:
        finder.abandon()
    if not (loop := finder.steady()):
        return {"wall_ns": 1e9 * (time.perf_counter() - start)}
    step = loop.usual_watch().step(pace := loop.pace())
    by_optimizer = loop.line == steps.OPTIMIZER
    step.startup_us = 1e6 * (loop.ticks[0 if by_optimizer else 1].seconds - began)
    what = (
        "the time from one optimizer.step() to the next"
        if by_optimizer
        else f"a turn of the loop at line {loop.line}"
    )
    step.notes += [
        f"A step is {what}. The wall time is from {counted(len(pace.walls), 'step')} after the warm-up.",
        *notes,
    ]
    return asdict(step)


def _whole(script: str, wall_ns: float) -> Step:
    import torch

    from slowcase.profiling import loops
    from slowcase.profiling.pace import Pace
    from slowcase.profiling.watching import Watch

    if torch.cuda.is_available():
        torch.cuda.init()
    with (watch := Watch()).timed():
        _run(script, {loops.IS_COMPILING: lambda: True})
    return watch.step(Pace([wall_ns], [0]))


def main(out: str, wall_ns: str, script: str, *arguments: str) -> None:
    began, out_path, path = time.perf_counter(), Path(out), Path(script).absolute()
    sys.argv[:], sys.path[0] = [script, *arguments], str(path.resolve().parent)
    from slowcase.gpu.tracer import TraceLost

    try:
        found = asdict(_whole(str(path), float(wall_ns))) if float(wall_ns) else _by_steps(str(path), began)
    except TraceLost as error:
        found = {"refusal": f"{path.name} cannot be profiled: {error}."}
    out_path.write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
