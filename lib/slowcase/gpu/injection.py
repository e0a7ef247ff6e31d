"""The CUPTI library in native/, which watches a process from inside: building it, and what it writes."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from slowcase.errors import MissingTool
from slowcase.files import digest, digest_path
from slowcase.model.measurements import Machine
from slowcase.model.trace import Activity, ApiCall, Trace, demangled

NATIVE = Path(__file__).with_name("native")
# CUpti_ActivityMemcpyKind and CUpti_ActivityMemoryKind, as torch's profiler words them.
DIRECTIONS = dict(
    enumerate(["", "HtoD", "DtoH", "HtoA", "AtoH", "AtoA", "AtoD", "DtoA", "DtoD", "HtoH", "PtoP"])
)
MEMORIES = dict(
    enumerate(["Unknown", "Pageable", "Pinned", "Device", "Array", "Managed", "Device", "Managed"])
)


def _roots() -> Iterator[Path]:
    """Where CUPTI and CUDA's headers may lie: in torch's wheels, in conda's environment, or in a toolkit."""
    for wheels in (Path(folder) / "nvidia" for folder in sys.path):
        yield from (wheels / name for name in ("cu13", "cuda_cupti", "cuda_runtime"))
    for toolkit in map(Path, (sys.prefix, os.environ.get("CUDA_HOME", "/usr/local/cuda"))):
        yield from (toolkit / "extras/CUPTI", toolkit, *toolkit.glob("targets/*"))


def _find(pattern: str) -> Path:
    if found := next((path for root in _roots() for path in sorted(root.glob(pattern))), None):
        return found
    raise MissingTool(
        f"there is no {Path(pattern).name.partition('.[')[0]}, which torch's CUDA wheels and the toolkit have"
    )


def _built(name: str, sources: Sequence[str], options: Sequence[str]) -> Path:
    """Return a shared library of these files in native/, which is compiled on first use."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "slowcase"
    path = folder / f"{name}-{digest([digest_path(NATIVE), options])}.so"
    if path.exists():
        return path
    if not (compiler := shutil.which("cc")):
        raise MissingTool("there is no C compiler")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            # CUPTI's headers use nothing of this one, which needs others that the wheels lack.
            Path(scratch, "builtin_types.h").touch()
            draft = Path(scratch, path.name)
            command: list[str | Path] = [compiler, "-O1", "-shared", "-fPIC", f"-I{scratch}", "-o", draft]
            command += [*(NATIVE / source for source in sources), *options]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                errors = [line for line in done.stderr.splitlines() if "error" in line] or ["it says nothing"]
                raise MissingTool(f"cc cannot build the tracer: {errors[0].rpartition('error: ')[2]}")
            return draft.replace(path)
    except OSError as error:
        raise MissingTool(f"the tracer cannot be kept ({error.strerror}): set XDG_CACHE_HOME") from None


@cache
def library() -> Path:
    """Return the library that the CUDA driver loads into a program."""
    cupti = _find("lib*/libcupti.so.[0-9][0-9]")
    includes = [f"-I{_find(f'include/{header}').parent}" for header in ("cupti_activity.h", "cuda.h")]
    linking = [str(cupti), "-Xlinker", f"-rpath={cupti.parent}", "-ldl", "-lpthread"]
    return _built("libslowcase", ["inspecting.c", "tracing.c"], includes + linking)


def variables(folder: Path, closed_files: str | None = None) -> dict[str, str]:
    """Return those that make a program trace itself into `folder`, or with `closed_files`, inspect itself."""
    common = {"CUDA_INJECTION64_PATH": str(library()), "SLOWCASE_RECORDS": str(folder)}
    if closed_files:
        return common | {"SLOWCASE_INSPECT": closed_files}
    exiting = _built("libslowcase-exiting", ["exiting.c"], [])
    return common | {
        "LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {exiting}".strip(),
        # AddressSanitizer would refuse to start after another library.
        "ASAN_OPTIONS": f"verify_asan_link_order=0:{os.environ.get('ASAN_OPTIONS', '')}",
    }


def _records(path: Path) -> Iterator[list[str]]:
    with path.open(errors="replace") as file:
        yield from (
            line[:-1].split("\t") for line in file if line.endswith("\n")
        )  # a killed process cuts one


@dataclass
class Traced:
    """All the processes of one run. Times are on the clock of `time.monotonic_ns`."""

    trace: Trace = field(default_factory=Trace)
    card: Machine | None = None
    limits: dict[str, int] = field(default_factory=dict)
    problem: str = ""  # that leaves the trace incomplete


def _copy_name(direction: int, source: int, target: int) -> str:
    return f"Memcpy {DIRECTIONS.get(direction)} ({MEMORIES.get(source)} -> {MEMORIES.get(target)})"


def _add_process(found: Traced, path: Path, first_number: int) -> None:
    names, shift, has_ended, calls, cards = dict[int, str](), 0, False, dict[int, ApiCall](), {}
    activities = []
    for kind, *fields in _records(path):
        if kind == "name":
            names[int(fields[0])] = demangled(fields[1])
            continue
        values = list(map(int, fields))
        if kind == "begin":
            status, shift = values[0], values[2] - values[1]
            found.problem = f"CUPTI refused to trace it, with error {status}" if status else found.problem
        elif kind in ("end", "lost"):
            has_ended |= kind == "end"
            found.problem = "CUPTI dropped some of its records" if kind == "lost" else found.problem
        elif kind == "card":
            cards[values[0]] = values[1:]
        elif not values[2] >= values[1] > 0:
            if kind != "call":  # one that was under way at the process's end has no times either
                found.problem = "CUPTI could not collect the times of some of its work"
        else:
            head, rest = (first_number + values[0], values[1] + shift, values[2] + shift), values[3:]
            if kind == "call":
                call = ApiCall(*head, names[rest[0]].partition("_")[0], first_number + rest[1])
                calls[call.number] = min(calls.get(call.number, call), call)  # the outer one starts first
            elif kind == "kernel":
                stream, device, name, blocks, threads, registers, shared_bytes = rest
                shape = blocks, threads, registers, shared_bytes
                activities.append(Activity(*head, names[name], stream, "kernel", *shape, device=device))
            else:
                what = _copy_name(*rest[3:]) if kind == "copy" else "Memset (Device)"
                activities.append(Activity(*head, what, rest[0], kind, bytes=rest[2], device=rest[1]))  # type: ignore[arg-type]
    if not has_ended:
        found.problem = "one of its processes was killed or crashed, and took the last of its records with it"
    found.trace.activities += activities
    found.trace.calls += sorted(calls.values())
    found.trace.cards |= {device: names[card[0]] for device, card in cards.items()}
    if activities and (card := cards.get(activities[0].device)):
        name, major, minor, sms, warps, registers, shared_bytes, khz, kilobytes_a_second = card
        found.card = Machine(
            names[name], {}, f"sm_{major}{minor}", sms, 32 * warps, peak_gbs=kilobytes_a_second / 1e6
        )
        found.limits = {
            "sms": sms,
            "threads": 32 * warps,
            "registers": registers,
            "shared_bytes": shared_bytes,
        }
        found.limits |= {"mhz": khz // 1000, "capability": 10 * major + minor}


def read_trace(folder: Path) -> Traced:
    found = Traced()
    for process, path in enumerate(sorted(folder.glob("*.trace"))):
        _add_process(found, path, process << 32)
    found.trace.activities.sort()
    return found


class Launch(NamedTuple):
    """A kernel's first in one shape."""

    symbol: str
    blocks: int
    threads: int
    is_closed: bool
    launcher: Path  # the executable or library whose code launched it
    binary: Path | None = None


def read_launches(folder: Path) -> tuple[list[Launch], dict[int, str]]:
    """With the driver's error for each order that failed."""
    launches, failures = dict[tuple[Path, str], Launch](), {}
    for path in sorted(folder.glob("*.launches")):
        for kind, number, *fields in _records(path):
            if kind == "launch":
                blocks, threads, is_closed, symbol, launcher = fields[:5]
                launches[path, number] = Launch(
                    symbol, int(blocks), int(threads), is_closed == "1", Path(launcher)
                )
            elif kind == "binary":
                launches[path, number] = launches[path, number]._replace(binary=folder / fields[0])
            else:
                failures[int(number)] = fields[0]
    return list(launches.values()), failures
