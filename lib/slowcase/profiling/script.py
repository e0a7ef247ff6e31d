"""Profile an unchanged script, in a process of its own."""

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from slowcase.errors import UsageError
from slowcase.model.step import Step
from slowcase.process import runner
from slowcase.profiling import script_host

TIMEOUT = 600  # seconds, for a script whose files are protected
STANDARD_INPUT = 0
STANDARD_ERROR = 2  # which takes the script's output, and leaves standard output to the tables


@dataclass
class Script:
    """A user's script, with its arguments. `timeout` is the user's own limit, if any."""

    path: Path
    arguments: Sequence[str]
    timeout: float | None

    def run(self, is_protected: bool, first_run: dict[str, Any] | None = None) -> dict[str, Any]:
        """Run it under script_host.py, and return what that reports."""
        timeout = self.timeout or (TIMEOUT if is_protected else None)
        with tempfile.TemporaryFile(buffering=0) as channel:
            channel.write(json.dumps({"is_protected": is_protected, "first_run": first_run}).encode())
            host = [sys.executable, "-P", "-m", script_host.__name__, str(channel.fileno())]
            ending = runner.run(
                [*host, self.path, *self.arguments],
                timeout=timeout,
                protection=runner.Protection(projects=[self.path]) if is_protected else None,
                stdout=STANDARD_ERROR,
                descriptors=[channel.fileno()],
            )
            channel.seek(0)
            result: dict[str, Any] | None = json.loads(channel.read() or "{}").get("result")
        name = self.path.name
        if ending.timed_out and not result:
            raise UsageError(f"{name} was stopped after {timeout:g} s, with no profile yet. See --timeout.")
        if not result:
            raise UsageError(f"{name} {ending.in_words()}, so it has no profile.")
        if "refusal" in result:
            raise UsageError(f"{name} cannot be profiled: {result['refusal']}.")
        return result


def _profile_protected(script: Script) -> Step:
    try:
        start = os.lseek(STANDARD_INPUT, 0, os.SEEK_CUR)
    except OSError:  # it is a pipe or a terminal
        start = None
    result = script.run(is_protected=True)
    if "step" not in result:
        if start is not None:
            os.lseek(STANDARD_INPUT, start, os.SEEK_SET)
        try:
            result = script.run(is_protected=True, first_run=result)
        except UsageError as error:
            advice = " If it reads a pipe, give it a file with < instead." if start is None else ""
            raise UsageError(f"With no loop of four steps it was run again, and {error}{advice}") from None
    if "step" not in result:
        raise UsageError(f"{script.path.name} has no loop of four steps, and uses torch only in a thread.")
    step = msgspec.convert(result["step"], Step)
    step.notes.append(runner.discarded_note("script"))
    return step


def _profile_unprotected(script: Script, note: str) -> Step:
    result = script.run(is_protected=False)
    if "step" not in result:
        raise UsageError(
            f"{script.path.name} has no loop of four steps. To profile all of it would take a second run, "
            f"which is made only with the files protected. {note}"
        )
    step = msgspec.convert(result["step"], Step)
    step.notes.append(note)
    return step


def profile(path: Path, arguments: Sequence[str], timeout: float | None, keep_writes: bool) -> Step:
    """Return the script's steady step. It is cut short or repeated only while its files are protected."""
    if not path.is_file():
        raise UsageError(f"There is no file {str(path)!r}.")
    script = Script(path, arguments, timeout)
    if keep_writes:
        return _profile_unprotected(script, runner.kept_note("script"))
    try:
        return _profile_protected(script)
    except runner.CannotProtect as error:
        runner.warn_unprotected("script", error)
        return _profile_unprotected(script, runner.kept_note("script", error))
