"""Run a script as Python would, and watch it: `python -P -m` this, DESCRIPTOR SCRIPT [ARGUMENTS].

The open file DESCRIPTOR holds the orders as JSON, and takes the result in their place. Nothing here imports
torch or NumPy before the script does, since they read some of their settings as they load.
"""

import builtins
import json
import os
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from slowcase.errors import TraceLost
from slowcase.profiling import loops, memory_limit
from slowcase.profiling.importing import ImportWatcher

if TYPE_CHECKING:
    from slowcase.profiling.script_runs import BySteps, Whole

EXIT_SECONDS = 5.0  # for a protected script's threads and exit handlers, after its last line


def _exit_at_once() -> NoReturn:
    """End the process with no exception, which the script could swallow or answer by saving its model."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(0)


class Host:
    """One run of a script. The orders say whether it `is_protected`, and what its `first_run` found."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        orders = json.loads(os.pread(descriptor, os.fstat(descriptor).st_size, 0))
        self._descriptor = descriptor
        self._is_protected: bool = orders["is_protected"]
        self._first_run: dict[str, Any] | None = orders["first_run"]
        self._process = os.getpid()
        self._environment = dict(os.environ)
        self._began = self._watched_since = time.perf_counter()
        self._bytes_before = memory_limit.peak_bytes()
        self._watcher: BySteps | Whole | None = None

    def _after_torch(self) -> None:
        from slowcase.profiling import script_runs

        if not self._first_run:
            self._watcher = script_runs.BySteps(self._began, self._stop if self._is_protected else None)
        elif threading.current_thread() is threading.main_thread():
            # Tracing the GPU starts CUDA now, so settings like CUDA_VISIBLE_DEVICES must be in place.
            os.environ.update(self._first_run["variables"])
            self._watcher = script_runs.Whole(self._first_run, self._stop)
        self._watched_since, self._bytes_before = time.perf_counter(), memory_limit.peak_bytes()

    def _stop_watching(self) -> None:
        if self._watcher:
            self._watcher.close()

    def _report(self) -> None:
        result: dict[str, Any] = {
            "wall_ns": 1e9 * (time.perf_counter() - self._watched_since),
            "grown_bytes": memory_limit.peak_bytes() - self._bytes_before,
            "variables": dict(os.environ.items() - self._environment.items()),
            "imports_torch": bool(self._watcher),
        }
        try:
            self._stop_watching()
            if self._watcher:
                result |= self._watcher.result()
        except TraceLost as error:
            result = {"refusal": str(error)}
        os.ftruncate(self._descriptor, 0)
        os.pwrite(self._descriptor, json.dumps({"result": result}).encode(), 0)

    def _stop(self) -> NoReturn:
        try:
            self._report()
        except Exception as error:  # ours, which must not reach the script
            sys.excepthook(type(error), error, error.__traceback__)
        _exit_at_once()

    def run(self, script: Path) -> None:
        """Run the script as the module __main__, and report on it if it succeeds."""
        sys.meta_path.insert(0, ImportWatcher(self._after_torch, marks_loops=not self._first_run))
        if self._first_run and not self._first_run["imports_torch"]:  # its profiler sees CuPy's kernels too
            os.environ.update(self._first_run["variables"])
            import_module("torch")
        elif "torch" in sys.modules:  # by a sitecustomize module
            self._after_torch()
        module = sys.modules["__main__"] = ModuleType("__main__")
        loader = SourceFileLoader("__main__", str(script))
        vars(module).update(__file__=str(script), __builtins__=builtins, __loader__=loader, __cached__=None)
        try:
            exec(loops.compile_with_marks(script.read_bytes(), str(script), vars(module)), vars(module))
        except SystemExit as ending:
            if ending.code:
                self._stop_watching()
                raise
        except BaseException as error:
            self._stop_watching()
            scripts_part = error.__traceback__ and error.__traceback__.tb_next
            sys.excepthook(type(error), error.with_traceback(scripts_part), scripts_part)
            sys.exit(1)
        if os.getpid() != self._process:  # a forked child has run to the script's end
            return
        self._report()
        if self._is_protected:
            deadline = threading.Timer(EXIT_SECONDS, _exit_at_once)
            deadline.daemon = True
            deadline.start()


def main(descriptor: str, script: str, *arguments: str) -> None:
    """Give the script the arguments and the module path that `python SCRIPT` would, and run it."""
    path = Path(script).absolute()
    sys.argv[:] = [script, *arguments]
    sys.path.insert(0, str(path.resolve().parent))
    Host(int(descriptor)).run(path)


if __name__ == "__main__":
    main(*sys.argv[1:])
