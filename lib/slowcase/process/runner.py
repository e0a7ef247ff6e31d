"""Run a user's program: with a time limit, passing signals on, and leaving nothing of it running."""

import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from types import FrameType
from typing import IO, Any

from slowcase.errors import UsageError
from slowcase.process import surroundings, warden
from slowcase.process.warden import Orders, Report

Stream = IO[Any] | int | None
WAITING = "slowcase: waiting for the program to end. Press Ctrl-C again to kill it.\n"


class CannotProtect(UsageError):
    """This machine cannot protect the user's files, so the program was not started. The message says why."""


@dataclass(frozen=True)
class Protection:
    """Asks that a program's writes go to a scratch folder, and that its experiment trackers stay offline."""

    projects: Sequence[Path] = ()  # which are protected even inside a cache, as the working folder is
    outputs: Sequence[Path] = ()  # folders of ours that it may really write to


def discarded_note(program: str) -> str:
    """Say what became of the writes of a "script" or "command" that ran protected."""
    return (
        f"What the {program} wrote went to a scratch folder, and was discarded; --keep-writes keeps it. "
        "What it sent over the network cannot be undone."
    )


def kept_note(program: str, cause: CannotProtect | None = None) -> str:
    """Say that it ran unprotected, and why, unless the user asked for that."""
    because = f" Files cannot be protected here, since {cause}." if cause else ""
    return f"The {program} ran to its end, and its writes are real.{because}"


def warn_unprotected(program: str, cause: CannotProtect) -> None:
    """Tell the user before an unprotected run that they did not ask for."""
    outcome = f"The {program} will run once, to its end, and its writes are real."
    print(f"slowcase: files cannot be protected here, since {cause}. {outcome}", file=sys.stderr, flush=True)


@contextmanager
def _passing_signals_to(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """Pass on the signals that would end us, and raise KeyboardInterrupt afterwards if there was one."""
    received: list[int] = []

    def pass_on(number: int, _: FrameType | None) -> None:
        if not received and number == signal.SIGINT:
            os.write(2, WAITING.encode())
        received.append(number)
        process.send_signal(number)

    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in warden.PASSED_ON:
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    handlers.callback(signal.signal, number, signal.signal(number, pass_on))
        yield
    if received:
        raise KeyboardInterrupt


def run(
    command: Sequence[str | Path],
    *,
    timeout: float | None,
    protection: Protection | None = None,
    variables: Mapping[str, str] | None = None,
    stdin: Stream = None,
    stdout: Stream = None,
    stderr: Stream = None,
    descriptors: Sequence[int] = (),
) -> Report:
    """Run the command until all its processes have ended, and return how the first one did.

    Args:
        command: The program and its arguments.
        timeout: Seconds after which it is asked to end, and soon after killed.
        protection: With this, the user's files stay as they are, or else CannotProtect is raised.
        variables: Added to its environment.
        descriptors: Open files that it inherits, besides the three streams.
    """
    environment = {**os.environ, **(variables or {})}
    with ExitStack() as stack:
        report = stack.enter_context(tempfile.TemporaryFile())
        orders = Orders(list(map(str, command)), timeout, None, [], os.getpid(), report.fileno())
        if protection:
            if (sys.platform, platform.machine()) != ("linux", "x86_64"):
                raise CannotProtect("this is not Linux on x86-64")
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="slowcase-"))
            caches = surroundings.caches(environment, [Path.cwd(), *protection.projects])
            orders.scratch = os.path.realpath(scratch)
            orders.shared = [os.path.realpath(folder) for folder in (*caches, *protection.outputs)]
            environment = surroundings.with_trackers_offline(environment)
        process = subprocess.Popen(
            # With -P, no file in the working folder can stand in for a module of Python's.
            [sys.executable, "-P", "-m", warden.__name__, json.dumps(asdict(orders))],
            env=environment,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            pass_fds=[report.fileno(), *descriptors],
            start_new_session=True,  # so that it gets each signal once, from us
        )
        with process, _passing_signals_to(process):
            process.wait()
        report.seek(0)
        if not (text := report.read()):
            raise UsageError(f"The process that watched the program ended with status {process.returncode}.")
    ending = Report(**json.loads(text))
    if ending.unprotected_because:
        raise CannotProtect(ending.unprotected_because)
    return ending
