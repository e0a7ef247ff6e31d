"""Run a user's shell command once, timed and perhaps traced."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from slowcase.assembly.from_files import CLOSED_FILES
from slowcase.errors import UsageError
from slowcase.gpu import injection
from slowcase.gpu.injection import Traced
from slowcase.markup import plain
from slowcase.model.kernels import Kernel
from slowcase.process import runner
from slowcase.racing import inspection

MOST_OUTPUT, TAIL = 64 << 20, 2000
ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


class Failed(UsageError):
    """The command gave no result.

    `how` goes on from its name. `last_words` are its own, and may hold secrets, so they go into no file.
    """

    def __init__(self, how: str, last_words: str = "") -> None:
        super().__init__(f"{how}: {last_words}" if last_words else how)
        self.how = how
        self.last_words = last_words


@dataclass
class Run:
    """One run of a command that succeeded."""

    began_ns: int
    wall_ns: int
    output: bytes  # up to a byte past MOST_OUTPUT
    left_processes: bool
    traced: Traced = field(default_factory=Traced)


def program_of(line: str) -> Path:
    """Return the program that a shell line starts with. Nothing else of a line is safe to pass on."""
    with suppress(ValueError):  # an open quote
        first = next((word for word in shlex.split(line) if not ASSIGNMENT.match(word)), "")
        if shutil.which(os.path.expanduser(first)):
            return Path(first)
    return Path("command")


def _last_words(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL))
    return plain(file.read().decode(errors="replace").strip().rpartition("\n")[2])[:300]


@dataclass(frozen=True)
class Command:
    """A shell line, and the seconds that each run of it may take."""

    line: str
    timeout: float | None

    def run(self, variables: Mapping[str, str] = {}, protection: runner.Protection | None = None) -> Run:
        """Run it with these added to its environment. Raises Failed unless it ends with status 0."""
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            ending = runner.run(
                ["/bin/sh", "-c", self.line],
                timeout=self.timeout,
                protection=protection,
                variables=variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
            )
            if ending.timed_out:
                raise Failed(f"was stopped after {self.timeout:g} s")
            if ending.status:
                raise Failed(ending.in_words(), _last_words(errors) or _last_words(output))
            output.seek(0)
            return Run(ending.began_ns, ending.wall_ns, output.read(MOST_OUTPUT + 1), ending.left_processes)

    def _recording_into(self, folder: Path, variables: Mapping[str, str], is_protected: bool) -> Run:
        return self.run(variables, runner.Protection(outputs=[folder]) if is_protected else None)

    def traced(self, is_protected: bool = False) -> Run:
        """Run it with its GPU work traced."""
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            run = self._recording_into(folder, injection.variables(folder), is_protected)
            run.traced = injection.read_trace(folder)
        return run

    def look_inside(self, kernels: Sequence[Kernel], arch: str, is_protected: bool = False) -> None:
        """Inspect these kernels, which takes up to two more runs."""

        @contextmanager
        def inspected(folder: Path) -> Iterator[None]:
            try:
                self._recording_into(folder, injection.variables(folder, CLOSED_FILES), is_protected)
            except runner.CannotProtect as error:
                raise UsageError(f"that takes more runs, and files cannot be protected: {error}") from None
            except Failed as error:
                raise UsageError(f"under inspection the command {error.how}") from None
            yield

        for _ in inspection.runs(kernels, arch, inspected):
            pass  # the command has run already
