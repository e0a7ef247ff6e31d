"""Execute one notebook through papermill, past any case that crashes, and say truthfully how it ended."""

import json
import logging
import os
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import papermill
from nbclient.exceptions import DeadKernelError
from nbformat import NotebookNode
from papermill.translators import PythonTranslator, papermill_translators

from slowcase.casebook import notebooks
from slowcase.errors import UsageError, first_line
from slowcase.lab import protocol, used_files
from slowcase.running.jobs import Job
from slowcase.running.jupyter import Kernel
from slowcase.site.summaries import Run

MAX_LOST = 25  # cases that may crash or hang before the notebook is given up
MAX_MESSAGE_LENGTH = 600


class _Translator(PythonTranslator):  # type: ignore[misc]
    """A writer of parameters as Python. papermill's own passes a tuple, and every key of a dict, as text."""

    @classmethod
    def translate_dict(cls, value: dict[Any, Any]) -> str:
        """Return a dict as Python's source, with its keys in their own types."""
        entries = (f"{cls.translate(key)}: {cls.translate(item)}" for key, item in value.items())
        return "{" + ", ".join(entries) + "}"

    @classmethod
    def translate(cls, value: Any) -> str:
        """Return a value as Python's source."""
        if isinstance(value, tuple):
            return "(" + "".join(f"{cls.translate(item)}," for item in value) + ")"
        return str(super().translate(value))


class _Progress:
    """papermill's hooks, which print each heading as it is reached and pass on the progress bars."""

    def __init__(self, notebook: NotebookNode, started: float, quiet: bool) -> None:
        self.notebook = notebook
        self.started = started
        self.quiet = quiet
        self.index = 0  # of the last cell that was started
        self.exited_early = False

    def notebook_started(self, notebook: NotebookNode) -> None:
        """Follow papermill's own copy of the notebook, which it fills in as far as it gets."""
        self.notebook = notebook

    def cell_started(self, cell: NotebookNode, cell_index: int) -> None:
        """Note how far the run has got, and print the cell's heading if it has one."""
        self.index = cell_index
        if self.quiet:
            return
        if headings := notebooks.headings(cell):
            print(f"  {time.monotonic() - self.started:4.0f} s  {headings[0]}", file=sys.stderr)

    def cell_failed(self, **_: Any) -> None:
        """Note that a cell raised, even if papermill takes that for success."""
        self.exited_early = True

    def write(self, text: str) -> None:
        """Take the notebook's standard error, and pass on only its progress bars."""
        if self.quiet or not text.startswith("\r"):
            return
        if sys.stderr.isatty():
            sys.stderr.write(text)
        elif text.strip():
            print(" " * 10 + text.strip().rpartition("\r")[2], file=sys.stderr)

    def flush(self) -> None:
        """Flush the standard error that `write` passes the bars on to."""
        sys.stderr.flush()


def _problem(error: Exception, log: Path) -> str:
    """Say why a notebook stopped, from papermill's error and the kernel's log."""
    if isinstance(error, papermill.PapermillExecutionError):
        message = error.evalue.strip().partition("\n")[0][:MAX_MESSAGE_LENGTH]
        is_ours = error.ename in ["UsageError", *(kind.__name__ for kind in UsageError.__subclasses__())]
        return str(message if is_ours else f"{error.ename}: {message}")
    logged = log.read_text(errors="replace").splitlines()
    last_words = f" Its last words: {logged[-1]}" if logged else ""
    if isinstance(error, DeadKernelError):
        return f"the kernel died, as after a crash or when memory runs out.{last_words}"
    return first_line(error) + last_words


def _without_outputs(path: Path) -> NotebookNode:
    notebook = notebooks.read(path)
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = []
            cell.execution_count = None
    return notebook


def _attempt(
    job: Job,
    source: NotebookNode,
    request: protocol.Request,
    variables: Mapping[str, str],
    started: float,
    stop: threading.Event,
) -> tuple[Run, protocol.InProgress | None]:
    """Run the notebook in one process. Return the run, and the measurement that ended it, if one did."""
    progress = _Progress(source, started, job.quiet or job.secondary)
    problem = None
    # A socket's path must be short.
    with tempfile.TemporaryDirectory(dir="/tmp" if os.access("/tmp", os.W_OK) else None) as folder:
        scratch = Path(folder)
        log = scratch / "kernel.log"
        (scratch / protocol.REQUEST).write_text(json.dumps(vars(request)))
        with log.open("wb") as log_file:
            kernel = Kernel(job.folder, scratch, log_file, variables)
            try:
                with kernel.watched(job.limits, started, stop):
                    papermill.execute_notebook(
                        source,
                        None,
                        job.parameters,
                        kernel_name="python3",
                        progress_bar=False,
                        kernel_manager_class=kernel.manager,
                        on_notebook_start=progress.notebook_started,
                        on_cell_start=progress.cell_started,
                        on_cell_error=progress.cell_failed,
                        stderr_file=progress,
                    )
            except Exception as error:
                problem = kernel.killed_because or _problem(error, log)
        fatal = kernel.in_progress() if kernel.case_hung or not kernel.killed_because else None
        journal = protocol.read_journal(scratch)
    notebook = progress.notebook
    if not problem and progress.exited_early:  # papermill takes sys.exit(0) for success
        problem = "a cell called sys.exit, so the rest did not run"
    notebook.cells = [
        cell for cell in notebook.cells if "papermill-error-cell-tag" not in cell.metadata.get("tags", ())
    ]
    return Run(notebook, journal, problem, progress.index), fatal


def execute(job: Job, request: protocol.Request, variables: Mapping[str, str], stop: threading.Event) -> Run:
    """Run the job's notebook, and go on in a fresh process after each case that crashes or hangs.

    `variables` are added to the kernel's environment. Each lost case is entered in `request.lost`, so that
    the next process does not try it again.
    """
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", module="nbformat|papermill|jupyter_client|traitlets")
    papermill_translators.register("python3", _Translator)
    source = _without_outputs(job.notebook)
    started = time.monotonic()
    lost = []
    while True:
        run, fatal = _attempt(job, source, request, variables, started, stop)
        if fatal and run.problem:
            request.lost[fatal.key] = fatal.fault or run.problem
            lost.append(f"In {fatal.what}: {request.lost[fatal.key]}")
            if edited := used_files.changed(Path(request.saved)):
                run.problem = f"it cannot go on in a fresh process, since {', '.join(edited)} changed"
            elif len(lost) == MAX_LOST:
                run.problem = f"it gave up after {MAX_LOST} cases had crashed or hung"
            else:
                print(f"{job.page}: {lost[-1]}\n  Going on in a fresh process.", file=sys.stderr)
                continue
        run.lost = lost
        return run
