"""Profile a function, a script or a trace, whichever it is given."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from slowcase.errors import UsageError
from slowcase.model.step import Step
from slowcase.profiling import script
from slowcase.profiling.result import Profile
from slowcase.tracing import sources

Subject = Callable[[], Any] | str | os.PathLike[str]


def step_of(
    subject: Subject, arguments: Sequence[str] = (), timeout: float | None = None, keep_writes: bool = False
) -> Step:
    """Measure or read the subject's step. The other arguments are for a script."""
    if callable(subject):
        from slowcase.profiling import function  # a trace needs no torch

        return function.profile(subject)
    if not isinstance(subject, str | os.PathLike):
        raise UsageError(
            f"profile needs a function with no arguments, or a path, not a {type(subject).__name__}."
        )
    path = Path(subject)
    if path.suffix == ".py":
        return script.profile(path, arguments, timeout, keep_writes)
    if arguments:
        raise UsageError(f"Only a script that ends in .py takes arguments, such as {arguments[0]!r}.")
    return sources.read(path)


def profile(step: Subject, *, timeout: float | None = None, keep_writes: bool = False) -> Profile:
    """Say where a program's time goes, how fast it could be, and what to do. See docs/profiling.md.

    Args:
        step: A function with no arguments, which is called many times; or the path of a trace or a script.
        timeout: Seconds after which a script is stopped. By default 600, or none if it keeps its writes.
        keep_writes: Runs a script once, to its end, on the real files. By default its writes are discarded.
    """
    return Profile(step_of(step, (), timeout, keep_writes), step if callable(step) else None)
