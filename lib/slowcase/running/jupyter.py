"""The Jupyter kernel that a notebook runs in: how it starts, and when it is killed."""

import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager

from slowcase.files import read_json
from slowcase.lab import protocol

INTERRUPTED = "it was interrupted"
WATCH_SECONDS = 0.1


@dataclass(frozen=True)
class Limits:
    """How many seconds a whole notebook, and each of its cases, may take."""

    notebook: float
    case: float


class Kernel:
    """One notebook's Jupyter kernel. It is this interpreter, whatever kernels are installed.

    papermill starts it through the class in `manager`. `scratch` is the folder through which the command and
    the notebook talk, and `variables` are added to the kernel's environment.
    """

    def __init__(self, cwd: Path, scratch: Path, log: IO[bytes], variables: Mapping[str, str]) -> None:
        self.killed_because: str | None = None
        self.case_hung = False
        self._scratch = scratch
        self._pid: int | None = None
        # An inherited MPLBACKEND makes pyplot's figures vanish without an error.
        env = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
        env |= {protocol.FOLDER_VARIABLE: str(scratch), **variables}
        if "PYTHONPATH" in env:  # the kernel runs in another folder
            env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, env["PYTHONPATH"].split(os.pathsep)))
        # No history: kernels that run side by side would share its database.
        arguments = ["--ext=slowcase.lab.extension", "--HistoryManager.enabled=False"]
        launch_options = {
            "env": env,
            "cwd": str(cwd),
            "stdout": log,
            "stderr": log,
            "extra_arguments": arguments,
        }
        owner = self

        class Manager(AsyncKernelManager):
            """A manager that starts the kernel with our options, and notes its process id."""

            def __init__(self, **options: Any) -> None:
                specs = KernelSpecManager(kernel_dirs=[])
                super().__init__(kernel_spec_manager=specs, transport="ipc", ip=str(scratch / "k"), **options)
                self.connection_file = str(scratch / "connection.json")

            async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
                await super().start_kernel(**options | launch_options)
                owner._pid = getattr(self.provisioner, "pid", None)

        self.manager = Manager

    def in_progress(self) -> protocol.InProgress | None:
        """Return the measurement that the notebook has begun and not finished, if there is one."""
        marker = read_json(self._scratch / protocol.IN_PROGRESS)
        return protocol.InProgress(**marker) if marker else None

    @contextmanager
    def watched(self, limits: Limits, started: float, stop: threading.Event) -> Iterator[None]:
        """Kill the kernel if `stop` is set or a limit passes. The notebook's limit counts from `started`."""
        over = threading.Event()

        def watch() -> None:
            case = None
            case_started = started
            while not over.wait(WATCH_SECONDS):
                now = time.monotonic()
                current = self.in_progress()
                if current != case:
                    case = current
                    case_started = now
                if stop.is_set():
                    self.killed_because = INTERRUPTED
                elif now - started > limits.notebook:
                    self.killed_because = f"it timed out after {limits.notebook:g} s"
                elif case and now - case_started > limits.case:
                    self.killed_because = f"it timed out after {limits.case:g} s"
                    self.case_hung = True
                if self.killed_because and self._pid:
                    with suppress(ProcessLookupError):
                        os.killpg(self._pid, signal.SIGKILL)
                    return

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield
        finally:
            over.set()
            watcher.join()
