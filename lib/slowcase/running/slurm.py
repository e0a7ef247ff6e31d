"""Run jobs as one Slurm array, through submitit."""

import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from slowcase.errors import UsageError, counted
from slowcase.gpu import cards
from slowcase.running import one_job, signals
from slowcase.running.jobs import Job
from slowcase.running.jupyter import INTERRUPTED
from slowcase.site.summaries import Summary

FIRST_POLL_SECONDS = 1.0
POLL_GROWTH = 1.1
LONGEST_POLL_SECONDS = 30
LATE_FILE_SECONDS = 60  # a shared file system can show a result well after its job has ended
WARNING_SECONDS = 5  # before the time limit; Slurm may send it up to a minute earlier
ENDED = {"CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}
ENDED |= {"BOOT_FAIL", "NODE_FAIL"}
GPU_OPTIONS = ("gres", "gpus", "gpus-per-node", "gpus-per-task")
OURS = ("array", "clusters", "error", "output", "signal", "wait", *GPU_OPTIONS)  # a run depends on these
VARIABLES = {"array": "ARRAY_INX", "mem": "MEM_PER_NODE", "time": "TIMELIMIT"}  # the rest match their options
DEFAULT_MINUTES = 60
TRACEBACK_RULE = "\n" + 22 * "-"  # submitit draws one above and one below a failed job's traceback


@dataclass(frozen=True)
class Options:
    """What the command line asks of Slurm."""

    partition: str | None
    gpus: str | None  # [TYPE:]COUNT
    minutes: int | None
    more: dict[str, str | bool]  # for sbatch


def check(jobs: Sequence[Job]) -> None:
    """Raise unless submitit and Slurm are here, and Slurm can write its logs beside the jobs' pages."""
    try:
        import submitit  # noqa: F401
    except ImportError:
        raise UsageError("--slurm needs submitit: pip install submitit.") from None
    for command in ("sbatch", "srun", "squeue", "scancel"):
        if not shutil.which(command):
            raise UsageError(f"--slurm needs Slurm, and there is no {command} on PATH.")
    if re.search(r"[%\\\n]", str(jobs[0].out)):
        raise UsageError(f"Slurm cannot write its logs under {jobs[0].out}: choose an --out without % or \\.")


def _variable_for(option: str) -> str:
    """Return the name of the environment variable that overrides this option of sbatch."""
    return "SBATCH_" + VARIABLES.get(option, option.upper().replace("-", "_"))


@contextmanager
def _without_overrides(options: Options) -> Iterator[None]:
    """Hide Slurm's variables, which beat a script's options and filter what squeue and scancel act on."""
    given = [*OURS, *options.more]
    if options.partition:
        given.append("partition")
    if options.minutes:
        given.append("time")
    names = {"SLURM_CLUSTERS", *map(_variable_for, given)}
    hidden = {
        name: os.environ.pop(name)
        for name in list(os.environ)
        if name in names or name.startswith(("SQUEUE_", "SCANCEL_"))
    }
    try:
        yield
    finally:
        os.environ.update(hidden)


def _on_node(job: Job) -> Summary:
    """Run one job. This is what Slurm calls on the node."""
    card = next(iter(cards.visible()), None)
    if job.needs_gpu and not card:
        return one_job.unstarted(job, "its Slurm job was to run live on a GPU, and got none")
    # Our handlers replace submitit's, which would ignore the first signal and raise anywhere on the second.
    with signals.stop_on(signal.SIGTERM, signal.SIGUSR2) as stop:
        summary = one_job.run(job, card, stop)
    if summary.problem == INTERRUPTED:
        summary.problem = "Slurm ended its job: at the time limit, by pre-emption or by scancel"
    return summary


def _submit(jobs: Sequence[Job], options: Options) -> list[Any]:
    """Submit the jobs as one array, and return submitit's task for each."""
    import submitit
    from submitit.core.utils import FailedJobError

    gpus = options.gpus or ("0" if all(job.replays for job in jobs) else "1")
    with_gpu = int(gpus.rpartition(":")[2]) > 0
    sent = [replace(job, needs_gpu=with_gpu and not job.replays) for job in jobs]
    cpus = [f"--{name}={value}" for name, value in options.more.items() if name == "cpus-per-task"]
    # Not AutoExecutor, which runs jobs here if it finds no Slurm.
    executor = submitit.SlurmExecutor(
        jobs[0].out / ".slurm" / f"{time.strftime('%F')}-{secrets.token_hex(4)}"
    )
    executor.update_parameters(
        job_name="slowcase",
        partition=options.partition,
        gres=f"gpu:{gpus}" if with_gpu else None,
        time=options.minutes or DEFAULT_MINUTES,
        signal_delay_s=WARNING_SECONDS,
        stderr_to_stdout=True,
        wckey=None,
        # srun inherits --export=NONE, which drops submitit's variable, but from 22.05 not the CPUs.
        srun_args=["--export=ALL", *cpus],
        additional_parameters={name.replace("-", "_"): value for name, value in options.more.items()},
    )
    try:
        return list(executor.map_array(_on_node, sent))
    except FailedJobError as error:
        raise UsageError(f"Slurm refused the job: {' '.join(str(error).split())}") from None


def _states(array: str) -> dict[str, str] | None:
    """Return the state of each of the array's tasks by its id, or None if squeue fails.

    submitit would ask sacct, and waits for ever where there is no accounting.
    """
    command = ["squeue", "--noheader", "--array", "--states=all", "--format=%i %T", f"--jobs={array}"]
    answer = subprocess.run(command, capture_output=True, text=True)
    if answer.returncode and "Invalid job id" not in answer.stderr:  # it has been forgotten
        return None
    return dict(line.split(None, 1) for line in answer.stdout.splitlines())


def _outcome(job: Job, task: Any, state: str | None) -> Summary:
    """Return the summary that an ended task left, or else one that says how it failed."""
    from submitit.core.utils import FailedJobError

    try:
        if task.paths.result_pickle.exists():  # without it, result() would wait on sacct
            return task.result()  # type: ignore[no-any-return]
        why = "it left no result"
    except FailedJobError as error:
        why = str(error).split(TRACEBACK_RULE)[1].strip().splitlines()[-1]  # the end of its traceback
    how = f"its Slurm job {task.job_id} ended"
    if state:
        how += f" as {state}"
    return one_job.unstarted(job, f"{how}: {why}. Its log is {task.paths.stdout.relative_to(job.out)}.")


def _follow(waiting: dict[str, tuple[Job, Any]], array: str, stop: threading.Event) -> Iterator[Summary]:
    """Poll Slurm, and as each job ends, take it out of `waiting` and yield its summary."""
    pause = FIRST_POLL_SECONDS
    ended_at: dict[str, float] = {}
    while waiting and not stop.wait(pause):
        pause = min(POLL_GROWTH * pause, LONGEST_POLL_SECONDS)
        states = _states(array)
        if states is None:
            continue
        for number in [number for number in waiting if states.get(number, "FAILED") in ENDED]:
            job, task = waiting[number]
            waited = time.monotonic() - ended_at.setdefault(number, time.monotonic())
            owes_result = states.get(number) in (None, "COMPLETED") and not task.paths.result_pickle.exists()
            if not owes_result or waited >= LATE_FILE_SECONDS:
                del waiting[number]
                yield _outcome(job, task, states.get(number))


def run(jobs: Sequence[Job], stop: threading.Event, options: Options) -> Generator[Summary]:
    """Submit the jobs, and yield the summary of each as it ends. Those left at a stop are cancelled.

    A job that Slurm requeues goes on from its saved cases.
    """
    with _without_overrides(options):
        waiting = {task.job_id: (job, task) for job, task in zip(jobs, _submit(jobs, options), strict=True)}
        array = next(iter(waiting)).partition("_")[0]
        print(f"Slurm job {array}: {counted(len(jobs), 'run')} submitted", file=sys.stderr)
        try:
            yield from _follow(waiting, array, stop)
        finally:
            if waiting:
                subprocess.run(["scancel", array], capture_output=True)
