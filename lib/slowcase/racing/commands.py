"""Run a shell command once, timed and perhaps traced, and leave no process of it behind."""

import os
import re
import secrets
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from slowcase.assembly.from_files import CLOSED_FILES
from slowcase.errors import UsageError
from slowcase.gpu import injection
from slowcase.gpu.injection import Traced
from slowcase.model.launches import Launches
from slowcase.model.trace import Activity
from slowcase.racing import inspection
from slowcase.reading.quotes import plain

MARK = "SLOWCASE_RUN"  # in the environment, by which a process that has left its group is still found
MOST_OUTPUT, TAIL = 64 << 20, 2000
SECRET = re.compile(
    r"""((?:token|secret|passw(?:or)?d|key)\w*[= ]|://[^:/\s]+:)("[^"]*"|'[^']*'|[^\s@]+)""", re.I
)


class Failed(UsageError):
    """The command gave no result. The message goes on from its name."""


@dataclass
class Run:
    began_ns: int
    wall_ns: int
    output: bytes  # up to a byte past MOST_OUTPUT
    left_processes: bool
    traced: Traced = field(default_factory=Traced)


def shown(line: str) -> str:
    """For a page or a file, which may be passed on."""
    return plain(SECRET.sub(r"\1...", line))


def _marked(mark: str) -> list[int]:
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            found += [int(path.parent.name)] * (f"{MARK}={mark}".encode() in path.read_bytes())
    return found


def _kill(group: int, mark: str) -> bool:
    """Whether there was any process to kill."""
    were_left = bool(_marked(mark))
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
    deadline = time.monotonic() + 10
    while (left := _marked(mark)) and time.monotonic() < deadline:
        for process in left:
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
    return were_left


def _last_words(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL))
    return plain(file.read().decode(errors="replace").strip().rpartition("\n")[2])[:300]


@dataclass(frozen=True)
class Command:
    line: str
    timeout: float  # seconds for each run

    def run(self, variables: Mapping[str, str] = {}) -> Run:
        mark = secrets.token_hex(8)
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            began = time.monotonic_ns()
            process = subprocess.Popen(
                self.line,
                shell=True,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                env={**os.environ, **variables, MARK: mark},
                start_new_session=True,
            )
            timer = threading.Timer(
                self.timeout, process.kill
            )  # wait(timeout) polls, and would round the time
            try:
                timer.start()
                status = process.wait()
                wall = time.monotonic_ns() - began
            finally:
                timer.cancel()
                left_processes = _kill(process.pid, mark)
                process.wait()
            if wall >= 1e9 * self.timeout:
                raise Failed(f"was stopped after {self.timeout:g} s")
            if status:
                ending = f"ended with status {status}" if status > 0 else f"was killed by signal {-status}"
                words = _last_words(errors) or _last_words(output)
                raise Failed(f"{ending}: {shown(words)}" if words else ending)
            output.seek(0)
            return Run(began, wall, output.read(MOST_OUTPUT + 1), left_processes)

    def traced(self) -> Run:
        with tempfile.TemporaryDirectory() as folder:
            run = self.run(injection.variables(Path(folder)))
            run.traced = injection.read_trace(Path(folder))
        return run

    def look_inside(self, kernels: Sequence[tuple[Activity, Launches]], arch: str) -> None:
        def inspected(folder: Path) -> None:
            try:
                self.run(injection.variables(folder, CLOSED_FILES))
            except Failed as error:
                raise UsageError(f"under inspection the command {error}") from None

        inspection.look_inside(kernels, arch, inspected)
