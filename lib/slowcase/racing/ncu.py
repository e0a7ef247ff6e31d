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
from typing import Any

import cloudpickle
import torch

from slowcase.errors import MissingTool, UsageError, first_line
from slowcase.gpu import torch_internals
from slowcase.model.kernels import Launches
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
TIMEOUT, NOT_ALLOWED = 600, "ERR_NVGPUCTRPERM"


def measure(make_stage: Callable[[], Stage], cache: str) -> list[dict[str, Any]]:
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
    """Raises what `measure` would on this machine."""
    measure(partial(Stage, tuple, [partial(torch.ones, 1, device="cuda")]), "warm")


def from_report(text: str, failed: bool = False) -> list[dict[str, Any]]:
    """For each contender: DRAM bytes, and the shares of its warps' waiting by reason."""
    if NOT_ALLOWED in text:
        raise UsageError(
            f"This user may not read the GPU's counters ({NOT_ALLOWED}). explain() works without them."
        )
    found = next(iter(tables.find(tables.Text(text.splitlines()), "ID", "Metric Value")), None)
    if failed or not found:
        complaints = re.findall(r"==ERROR== (.+)|^(\w*Error: .+)", text, re.MULTILINE)
        raise UsageError(
            f"ncu gave no counters: {' '.join(map(''.join, complaints[:2])) or 'it says nothing'}"
        )
    kernels: dict[str, dict[str, Any]] = {}
    number = numbers_in(found)
    for row in found.records():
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


def merge(kernels: Sequence[Launches], counted: dict[str, dict[str, float]]) -> None:
    """A kernel with no counting copy gets the hardware's counts. A copy's own tell more."""
    for kernel in kernels:
        if "counts" not in kernel and (counts := counted.pop(kernel["name"], None)):
            kernel["counts"] = counts
            kernel.pop("unmeasured", None)


def _totals(kernels: Sequence[dict[str, Any]]) -> dict[str, Any]:
    longest = max(kernels, key=lambda metrics: metrics.get(TIME, 0), default={})
    stalls = Counter(
        {found[1]: value for name, value in longest.items() if (found := re.fullmatch(STALL, name))}
    )
    return {
        "kernels": {
            short_name(demangled(k["name"])): _counts(k)
            for k in sorted(kernels, key=lambda k: k.get(TIME, 0))
        },
        "dram_bytes": sum(k[DRAM] for k in kernels) if all(DRAM in k for k in kernels) else None,
        "stalls": {reason: value / (stalls.total() or 1) for reason, value in stalls.most_common(3)},
    }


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
