"""Measure the command's own cost, on notebooks that do next to nothing: `python benchmarks/runner.py`."""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import nbformat
import psutil
from nbformat import v4


def command(folder: Path, *arguments: str) -> tuple[float, float]:
    """Run the small notebook, and return the command's seconds and the peak MiB of its own process."""
    started = time.perf_counter()
    peak = 0
    full = [sys.executable, "-m", "slowcase", "run", "small.ipynb", *arguments]
    with psutil.Popen(full, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
    if process.returncode:
        sys.exit(f"{' '.join(full)} failed")
    return time.perf_counter() - started, peak / 2**20


def main(folder: Path) -> None:
    """Print the cost of one notebook, and of sweeps that are fresh or resumed."""
    cells = [v4.new_code_cell("n = 1", metadata={"tags": ["parameters"]}), v4.new_code_cell("sum(range(n))")]
    nbformat.write(v4.new_notebook(cells=cells), folder / "small.ipynb")
    print(f"one notebook, the whole command: {statistics.median(command(folder)[0] for _ in range(5)):.2f} s")
    for runs in (10, 100):
        (folder / "grid.yaml").write_text(f"n: {list(range(runs))}")
        for flags in ([], ["--resume"]):
            seconds, peak = command(folder, "--sweep", "grid.yaml", "--out", str(runs), *flags)
            kind = "resumed with nothing left" if flags else "fresh"
            print(f"{runs} runs, {kind}: {seconds:.1f} s, {seconds / runs:.2f} s each, {peak:.0f} MiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
