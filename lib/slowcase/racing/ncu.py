"""Hardware counters, from a fresh process under Nsight Compute. The GPU's clocks are left alone."""

import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import torch

from slowcase.errors import MissingTool, UsageError, first_line
from slowcase.gpu import torch_internals
from slowcase.model.kernels import Kernel
from slowcase.model.outcomes import Counters
from slowcase.model.trace import demangled, short_name
from slowcase.process import runner
from slowcase.racing.staging.stage import Stage
from slowcase.reading import tables
from slowcase.reading.ncu import numbers_in

STALL = "smsp__average_warps_issue_stalled_(.+)_per_issue_active.ratio"
DRAM = "dram__bytes.sum"  # the names for reads and for writes alone changed with Blackwell
TIME, LANES = "gpu__time_duration.sum", "smsp__thread_inst_executed.sum"
USED = "smsp__sass_average_data_bytes_per_sector_mem_global_op_{}.pct"
WAVEFRONTS = "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum"
ACCESSES = {"load": "ld", "store": "st"}
# The counts of assembly/patterns.py that the hardware keeps too.
COUNTS = {
    "instructions": "smsp__inst_executed.sum",
    "fp64s": "sm__inst_executed_pipe_fp64.sum",
    "shared_conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
    "hottest_atomics": "lts__d_atomic_input_cycles_active.max",
} | {
    f"{kind}_{what}": f"l1tex__t_{what}_pipe_lsu_mem_global_op_{op}.sum"
    for kind, op in ACCESSES.items()
    for what in ("requests", "sectors")
}
METRICS = ",".join([DRAM, TIME, LANES, WAVEFRONTS, *map(USED.format, ACCESSES.values()), *COUNTS.values()])
METRICS += f",regex:{STALL.replace('(.+)', '.*')}"
TIMEOUT = 600
NOT_ALLOWED = "ERR_NVGPUCTRPERM"
MOST_STALLS = 3


class Counted(NamedTuple):
    """What ncu read of one contender's call."""

    counters: Counters
    kernels: dict[str, dict[str, float]]  # the counts of one launch, by the kernel's short name


def measure(make_stage: Callable[[], Stage], cache: str) -> list[Counted]:
    """Call each of a stage's contenders once under ncu, and return what it read."""
    if not (ncu := shutil.which("ncu")):
        raise MissingTool("counters=True needs Nsight Compute's ncu on PATH. explain() works without it.")
    options = ["--csv", "--print-units=base", "--clock-control=none", "--profile-from-start=off"]
    options += ["--print-kernel-base=mangled"]
    options += [f"--cache-control={'all' if cache == 'cold' else 'none'}", f"--metrics={METRICS}"]
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder) / "work.pickle"
        try:
            pickled = cloudpickle.dumps((make_stage, torch.cuda.current_device()))
            work.write_bytes(cloudpickle.dumps((sys.path, pickled)))
        except Exception as error:
            raise UsageError(
                f"counters=True reruns the contenders in a fresh process, and could not send them there "
                f"({first_line(error)}). Define their kernels in a module that you import."
            ) from None
        command: list[str | Path] = [ncu, *options, sys.executable, "-m", __name__, work]
        report = Path(folder) / "report.txt"
        with report.open("wb") as output:
            ending = runner.run(
                command, timeout=TIMEOUT, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        if ending.timed_out:
            raise UsageError(f"ncu gave no counters: it was stopped after {TIMEOUT} s.")
        return from_report(report.read_text(errors="replace"), failed=ending.status != 0)


def try_out() -> None:
    """Raise what `measure` would on this machine."""
    measure(partial(Stage, tuple, [partial(torch.ones, 1, device="cuda")]), "warm")


def from_report(text: str, failed: bool = False) -> list[Counted]:
    """Return what ncu's output says of each contender."""
    if NOT_ALLOWED in text:
        raise UsageError(
            f"This user may not read the GPU's counters ({NOT_ALLOWED}). explain() works without them."
        )
    table = next(iter(tables.find(tables.Text(text.splitlines()), "ID", "Metric Value")), None)
    if failed or not table:
        complaints = re.findall(r"==ERROR== (.+)|^(\w*Error: .+)", text, re.MULTILINE)
        raise UsageError(
            f"ncu gave no counters: {' '.join(map(''.join, complaints[:2])) or 'it says nothing'}"
        )
    kernels: dict[str, dict[str, Any]] = {}
    number = numbers_in(table)
    for row in table.records():
        metrics = kernels.setdefault(row["ID"], {"name": row["Kernel Name"]})
        if row["Metric Value"][:1].isdigit():
            metrics[row["Metric Name"]] = number(row["Metric Value"])
    groups: list[list[dict[str, Any]]] = []
    for metrics in kernels.values():
        if torch_internals.SPIN_KERNEL in metrics["name"]:  # which we launch before each contender
            groups.append([])
        else:
            groups[-1].append(metrics)
    return [_totals(group) for group in groups]


def _counts(metrics: dict[str, Any]) -> dict[str, float]:
    counts = {name: metrics[metric] for name, metric in COUNTS.items() if metric in metrics}
    if LANES in metrics:
        counts["idle_instructions"] = counts.get("instructions", 0) - metrics[LANES] / 32
    if WAVEFRONTS in metrics:
        counts["shared_passes"] = metrics[WAVEFRONTS] - counts.get("shared_conflicts", 0)
    for kind, op in ACCESSES.items():
        counts[f"{kind}_waste"] = counts.get(f"{kind}_sectors", 0) * (
            1 - metrics.get(USED.format(op), 100) / 100
        )
    return {name: round(count) for name, count in counts.items() if count >= 1}


def merge(kernels: Sequence[Kernel], counted: Counted) -> None:
    """Give the hardware's counts to each kernel that has none from a counting copy, which would tell more."""
    left = dict(counted.kernels)
    for kernel in kernels:
        if kernel.counts is None and (counts := left.pop(kernel.name, None)):
            kernel.counts = counts
            kernel.unmeasured = ""


def _totals(launches: Sequence[dict[str, Any]]) -> Counted:
    longest = max(launches, key=lambda metrics: metrics.get(TIME, 0), default={})
    stalls = Counter(
        {stall[1]: value for name, value in longest.items() if (stall := re.fullmatch(STALL, name))}
    )
    shares = {reason: value / (stalls.total() or 1) for reason, value in stalls.most_common(MOST_STALLS)}
    is_counted = all(DRAM in metrics for metrics in launches)
    dram_bytes = sum(metrics[DRAM] for metrics in launches) if is_counted else None
    shortest_first = sorted(
        launches, key=lambda metrics: metrics.get(TIME, 0)
    )  # so the longest of a name stays
    counts = {short_name(demangled(metrics["name"])): _counts(metrics) for metrics in shortest_first}
    return Counted(Counters(dram_bytes, shares), counts)


def _run_under_ncu(work: Path) -> None:
    sys.path[:], pickled = cloudpickle.loads(work.read_bytes())
    make_stage, device = cloudpickle.loads(pickled)
    torch.cuda.set_device(device)
    stage = make_stage()
    for player in stage.players:
        stage.reset()
        player.call(*stage.args)  # compiles and loads
        stage.notice_changes()
        stage.reset()
        with torch.cuda.profiler.profile():
            torch_internals.spin(0)
            player.call(*stage.args)
            torch.cuda.synchronize()


if __name__ == "__main__":
    _run_under_ncu(Path(sys.argv[1]))
