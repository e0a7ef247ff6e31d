"""Score `slowcase speedup` by the scripts' own clocks, after `git apply`.

    python benchmarks/speedups.py OUT.json search|clock [--together N] [NAME...]

`search` runs the command on each script, with empty compile caches. `clock` then times each script as it
stands, with its diff, with torch.compile added to its model, and as an expert edited it. Both add to
OUT.json.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import Any

from slowcase.hosting.script import ONE_RANK

SCRIPTS = Path(__file__).with_name("scripts")
PATHS = {
    path.stem: path
    for folder in ("known", "unseen", "fresh")
    for path in sorted((SCRIPTS / folder).glob("*.py"))
    if not path.stem.endswith("_expert")
}
# The line before which a user would add torch.compile, and what they would add.
COMPILING = {
    "ddp_train": ("for step in", "model = torch.compile(model)\n"),
    "generate": ("prompts =", "model.forward = torch.compile(model.forward)\n"),
    "gnn": ("for epoch in", "model = torch.compile(model)\n"),
    "hf_lora": ("trainer.train()", "model.compile()\n"),
    "lightning_cls": ("        self.accuracy =", "        self.net = torch.compile(self.net)\n"),
    "pinn": ("history = []", "net = torch.compile(net)\n"),
    "ppo": ("for iteration in", "actor, critic = torch.compile(actor), torch.compile(critic)\n"),
}
KEPT = (
    "diff",
    "speedup",
    "low",
    "high",
    "answers",
    "parts",
    "once_s",
    "pays_after_steps",
    "attempts",
    "obstacles",
)
ROUNDS = 2  # of the script and its diff; the others run once
STARTING_AT_ONCE = 16
WORK = Path(tempfile.gettempdir()) / "slowcase-speedups"
Json = dict[str, Any]


def prepared(name: str, variant: str) -> tuple[Path, dict[str, str]]:
    """Return a new folder with the script, and an environment with the script's own compile caches."""
    folder = WORK / name / variant
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for path in (PATHS[name], SCRIPTS / "clock.py", SCRIPTS / "in_turn.py"):
        shutil.copy(path, folder)
    caches = {
        "TORCHINDUCTOR_CACHE_DIR": str(WORK / name / "inductor"),
        "TRITON_CACHE_DIR": str(WORK / name / "triton"),
    }
    return folder, {**os.environ, **caches}


def search(name: str) -> Json:
    """Run `slowcase speedup` on one script, and return what it reports and how long it took."""
    shutil.rmtree(WORK / name, ignore_errors=True)
    folder, environment = prepared(name, "search")
    command = [sys.executable, "-m", "slowcase", "speedup", f"{name}.py", "--json"]
    began = time.monotonic()
    with (WORK / f"{name}.log").open("w") as log:
        printed = subprocess.run(
            command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=log, check=False
        )
    report = json.loads(printed.stdout or "{}")
    return {"seconds": time.monotonic() - began, "status": printed.returncode} | {
        key: report.get(key) for key in KEPT
    }


def started(name: str, variant: str, diff: str | None) -> "subprocess.Popen[str]":
    """Start one variant of a script, and return once it waits for its turn, or has failed."""
    folder, environment = prepared(name, variant)
    script = folder / f"{name}.py"
    if variant.startswith("diff"):
        subprocess.run(["git", "apply"], input=diff, text=True, cwd=folder, check=True)
    elif variant == "compiled":
        line, added = COMPILING[name]
        script.write_text(script.read_text().replace(f"\n{line}", f"\n{added}{line}", 1))
    elif variant == "expert":
        shutil.copy(PATHS[name].with_stem(f"{name}_expert"), script)
    process = subprocess.Popen(
        [sys.executable, "in_turn.py", script.name],
        cwd=folder,
        env={**environment, **ONE_RANK} if name == "ddp_train" else environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    any(line == "READY\n" for line in process.stderr or ())
    return process


def variants_of(name: str, diff: str | None) -> list[str]:
    """Name the runs of one script, in the order in which they are timed."""
    pairs = [("script", "diff") if number % 2 else ("diff", "script") for number in range(1, ROUNDS + 1)]
    runs = [
        f"{side} {number}" for number, pair in enumerate(pairs) for side in pair if diff or side == "script"
    ]
    has_an_expert = PATHS[name].with_stem(f"{name}_expert").exists()
    return [*runs, *["compiled"] * (name in COMPILING), *["expert"] * has_an_expert]


def milliseconds(process: "subprocess.Popen[str]") -> float | None:
    """Give a script its turn, and return what its own clock says of an iteration."""
    assert process.stdin
    assert process.stderr
    with suppress(BrokenPipeError):  # it has failed already
        print(file=process.stdin, flush=True)
    reading = next(filter(None, (re.search(r"ITERATION (\S+) ms", line) for line in process.stderr)), None)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    return float(reading[1]) if reading else None


def main() -> None:
    """Run one stage on the scripts that are named, or on all."""
    parser = argparse.ArgumentParser()
    parser.add_argument("out", type=Path)
    parser.add_argument("stage", choices=["search", "clock"])
    parser.add_argument("names", nargs="*", default=list(PATHS))
    parser.add_argument("--together", type=int, default=1, help="searches at once")
    args = parser.parse_intermixed_args()
    results: Json = json.loads(args.out.read_text()) if args.out.exists() else {}
    card = subprocess.getoutput("nvidia-smi --query-gpu=name --format=csv,noheader -i 0")

    def save(name: str, result: Json) -> None:
        results[name] = result
        args.out.write_text(json.dumps(results, indent=1) + "\n")

    if args.stage == "search":
        with ThreadPoolExecutor(args.together) as pool:
            names = {pool.submit(search, name): name for name in args.names}
            for done in as_completed(names):
                about = {"set": PATHS[names[done]].parent.name, "card": card, "together": args.together}
                save(names[done], about | done.result())
        return
    runs = [(name, variant) for name in args.names for variant in variants_of(name, results[name]["diff"])]
    with ThreadPoolExecutor(STARTING_AT_ONCE) as pool:
        slowest_first = sorted(runs, key=lambda run: run[1] != "compiled")
        processes = {run: pool.submit(started, *run, results[run[0]]["diff"]) for run in slowest_first}
    for name in args.names:
        clocks: dict[str, list[float | None]] = {}
        for variant in variants_of(name, results[name]["diff"]):
            clocks.setdefault(variant.split()[0], []).append(milliseconds(processes[name, variant].result()))
        save(name, results[name] | {"clock_card": card, "ms": clocks})


if __name__ == "__main__":
    main()
