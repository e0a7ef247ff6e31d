"""The parent of a user's program: `python -m slowcase.process.warden ORDERS`, where ORDERS is JSON.

It is a process of its own so that it can still clean up when slowcase is killed, and so that every process
which the program starts, a daemon too, stays its descendant.
"""

import ctypes
import json
import os
import shutil
import signal
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from types import FrameType
from typing import NoReturn

from slowcase.process import ptrace, redirecting
from slowcase.process.scratch import Scratch

PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
ORPHANED = signal.SIGUSR1  # which the kernel sends when slowcase dies
GRACE_SECONDS = 10.0  # between being asked to end and being killed
SAVING_SECONDS = 120.0  # the same after a user's signal, for processes whose parent has ended
KILLING_SECONDS = 0.05  # between rounds of killing, since a process can fork meanwhile
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
IS_LINUX = sys.platform == "linux"


@dataclass
class Orders:
    """What the warden is to run, and how."""

    command: list[str]
    timeout: float | None
    scratch: str | None  # the folder for a protected program's changes
    shared: list[str]  # the folders that it may really change
    parent: int
    report: int  # the descriptor to write the Report to
    replaced: dict[str, str] = field(default_factory=dict)  # by a real file, the one that stands in for it


@dataclass
class Report:
    """How the program ended. Times are on the clock of `time.monotonic_ns`."""

    status: int = 0  # negative for a signal
    began_ns: int = 0
    wall_ns: int = 0
    timed_out: bool = False
    left_processes: bool = False
    unprotected_because: str = ""  # if so, the program was not started

    def in_words(self) -> str:
        """Say how it ended, in words that go on from the program's name."""
        return (
            f"was killed by signal {-self.status}" if self.status < 0 else f"ended with status {self.status}"
        )


def _control(option: int, value: int) -> None:
    if IS_LINUX:
        ptrace.libc.prctl(option, ctypes.c_ulong(value))


def send(number: int, processes: Iterable[int]) -> None:
    """Send a signal to those of the processes that are still there."""
    for process in processes:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(process, number)


class Warden:
    """Runs one program until the last of its processes has ended."""

    def __init__(self, orders: Orders) -> None:
        self._orders = orders
        self._report = Report()
        self._first_process = 0
        self._has_ended = False
        self._received: int | None = None  # the user's signal
        self._redirector: redirecting.Redirector | None = None

    def _become_the_program(self, go: int, complaints: int) -> NoReturn:
        """Run in the forked child, once the warden has had its chance to attach."""
        try:
            os.setpgid(0, 0)
            _control(PR_SET_PDEATHSIG, signal.SIGKILL)
            for number in (*PASSED_ON, signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            if not os.read(go, 1):
                os._exit(1)
            if self._orders.scratch:
                try:
                    redirecting.stop_at_file_calls()
                    os.stat("/")  # which fails if the warden cannot read our calls
                except OSError as error:
                    os.write(complaints, f"seccomp is not available ({error.strerror})".encode())
                    os._exit(1)
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            os.execvp(self._orders.command[0], self._orders.command)
        except OSError as error:
            os.write(2, f"{self._orders.command[0]}: {error.strerror}\n".encode())
        finally:
            os._exit(127)

    def _descendants(self) -> list[int]:
        import psutil  # only now, since most programs leave nothing behind

        living = []
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    living.append(process.pid)
        return living

    def _kill(self, *_: object) -> None:
        send(signal.SIGKILL, self._descendants())
        self._kill_after(KILLING_SECONDS)

    def _kill_after(self, seconds: float) -> None:
        """Set the time at which everything is killed, unless an earlier one is set."""
        is_set = signal.getsignal(signal.SIGALRM) == self._kill
        left = signal.getitimer(signal.ITIMER_REAL)[0]
        if not (is_set and 0 < left < seconds):
            signal.signal(signal.SIGALRM, self._kill)
            signal.setitimer(signal.ITIMER_REAL, seconds)

    def _terminate(self, *_: object) -> None:
        send(signal.SIGTERM, [self._first_process])
        self._kill_after(GRACE_SECONDS)

    def _time_out(self, *_: object) -> None:
        self._report.timed_out = True
        self._terminate()

    def _pass_on(self, number: int, _: FrameType | None) -> None:
        """Deliver the user's signal as `kill` or the terminal would have. A second one kills."""
        if self._received or self._has_ended:
            self._kill()
            return
        self._received = number
        send(number, [self._first_process if number == signal.SIGTERM else -self._first_process])
        if self._orders.scratch:  # then nothing that it could save is kept
            self._kill_after(GRACE_SECONDS)

    def _clear_up(self) -> None:
        """End what the first process has left running."""
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            send(signal.SIGKILL, [-self._first_process])  # outside Linux, orphans are not our children
            return
        left = self._descendants()
        self._report.left_processes = bool(left)
        if self._received in (None, signal.SIGTERM):  # the other signals have reached its whole group
            send(signal.SIGTERM, left)
        self._kill_after(SAVING_SECONDS if self._received else GRACE_SECONDS)

    def _wait(self) -> None:
        while True:
            try:
                process, status = os.waitpid(-1, ptrace.WAIT_FOR_THREADS_TOO if self._redirector else 0)
            except ChildProcessError:
                return
            if self._redirector and os.WIFSTOPPED(status):
                self._redirector.resume(process, status)
                continue
            if self._redirector:
                self._redirector.forget(process)
            if process == self._first_process:
                self._report.wall_ns = time.monotonic_ns() - self._report.began_ns
                self._report.status = os.waitstatus_to_exitcode(status)
                self._has_ended = True
                self._clear_up()

    def _attach(self, folder: str) -> bool:
        """Become the program's tracer, and say whether that is allowed."""
        try:
            ptrace.request(ptrace.SEIZE, self._first_process, ptrace.OPTIONS)
        except OSError as error:
            self._report.unprotected_because = f"ptrace is not allowed ({error.strerror})"
            return False
        scratch = Scratch(folder, self._orders.shared)
        for path, stand_in in self._orders.replaced.items():
            os.replace(stand_in, scratch.take(path, with_contents=True))
        self._redirector = redirecting.Redirector(scratch)
        return True

    def run(self) -> Report:
        """Start the program, and wait until nothing of it is left."""
        signal.pthread_sigmask(signal.SIG_BLOCK, [*PASSED_ON, ORPHANED])
        _control(PR_SET_CHILD_SUBREAPER, 1)
        _control(PR_SET_PDEATHSIG, ORPHANED)
        if os.getppid() != self._orders.parent:
            return self._report
        wait_for_go, go = os.pipe()
        read_complaints, complaints = os.pipe()
        self._first_process = os.fork()
        if not self._first_process:
            os.close(go)
            self._become_the_program(wait_for_go, complaints)
        os.close(complaints)
        os.setpgid(self._first_process, self._first_process)
        for number in PASSED_ON:
            signal.signal(number, self._pass_on)
        signal.signal(ORPHANED, self._terminate)
        signal.signal(signal.SIGALRM, self._time_out)
        if not self._orders.scratch or self._attach(self._orders.scratch):
            signal.setitimer(signal.ITIMER_REAL, self._orders.timeout or 0)
            self._report.began_ns = time.monotonic_ns()
            os.write(go, b"!")
        os.close(go)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        self._wait()
        signal.pthread_sigmask(signal.SIG_BLOCK, [*PASSED_ON, ORPHANED, signal.SIGALRM])
        self._report.unprotected_because += os.read(read_complaints, 1000).decode()
        return self._report


def main(orders: Orders) -> None:
    """Run the program, report on it, and remove its scratch folder."""
    os.set_inheritable(orders.report, False)
    try:
        os.write(orders.report, json.dumps(asdict(Warden(orders).run())).encode())
    finally:
        if orders.scratch:
            shutil.rmtree(orders.scratch, ignore_errors=True)


if __name__ == "__main__":
    main(Orders(**json.loads(sys.argv[1])))
