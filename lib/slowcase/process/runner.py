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
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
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
    replaced: Mapping[Path, bytes] = field(default_factory=dict)  # files that it sees with other contents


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
def needing_protection(command: str) -> Iterator[None]:
    """Refuse in plain words if the block finds that files cannot be protected here."""
    try:
        yield
    except CannotProtect as cause:
        raise UsageError(
            f"{command} runs a script many times and cuts it short, which it does only with your files "
            f"protected. That is not possible here, since {cause}."
        ) from None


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


class Program:
    """A user's program that has been started under a warden."""

    def __init__(self, warden_process: subprocess.Popen[bytes], report: IO[bytes]) -> None:
        self.warden = warden_process
        self._report = report

    def processes(self) -> list[int]:
        """Return the ids of the program's processes, of which the warden is not one."""
        import psutil  # only now, since most programs are just waited for

        with suppress(psutil.Error):
            return [process.pid for process in psutil.Process(self.warden.pid).children(recursive=True)]
        return []

    def kill(self) -> None:
        """End it at once, and wait until the warden has cleared up."""
        while self.warden.poll() is None:
            warden.send(signal.SIGKILL, self.processes())
            with suppress(subprocess.TimeoutExpired):
                self.warden.wait(warden.KILLING_SECONDS)

    def ending(self) -> Report:
        """Wait until all its processes have ended, and return how the first one did."""
        self.warden.wait()
        self._report.seek(0)
        if not (text := self._report.read()):
            status = self.warden.returncode
            raise UsageError(f"The process that watched the program ended with status {status}.")
        ending = Report(**json.loads(text))
        if ending.unprotected_because:
            raise CannotProtect(ending.unprotected_because)
        return ending


def _protect(orders: Orders, protection: Protection, scratch: str, environment: Mapping[str, str]) -> None:
    """Add to the orders all that the warden needs to protect the user's files."""
    caches = surroundings.caches(environment, [Path.cwd(), *protection.projects])
    orders.scratch = os.path.realpath(scratch)
    orders.shared = [os.path.realpath(folder) for folder in (*caches, *protection.outputs)]
    for number, (path, contents) in enumerate(protection.replaced.items()):
        stand_in = Path(scratch, f"stand-in-{number}")
        stand_in.write_bytes(contents)
        orders.replaced[os.path.realpath(path)] = str(stand_in)


@contextmanager
def started(
    command: Sequence[str | Path],
    *,
    timeout: float | None,
    protection: Protection | None = None,
    variables: Mapping[str, str] | None = None,
    stdin: Stream = None,
    stdout: Stream = None,
    stderr: Stream = None,
    descriptors: Sequence[int] = (),
) -> Iterator[Program]:
    """Start the command, and kill whatever is left of it when the block ends.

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
            _protect(orders, protection, scratch, environment)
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
        program = Program(process, report)
        stack.callback(program.kill)
        yield program


def run(command: Sequence[str | Path], **options: Any) -> Report:
    """Run the command to its end, passing signals on. The options are those of `started`."""
    with started(command, **options) as program:
        with _passing_signals_to(program.warden):
            program.warden.wait()
        return program.ending()
