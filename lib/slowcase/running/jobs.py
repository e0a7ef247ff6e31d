"""Turn a command line into jobs. Everything is checked here, before any notebook starts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from slowcase.casebook import catalog, notebooks, parameters
from slowcase.casebook.catalog import Investigation
from slowcase.errors import UsageError, unknown
from slowcase.files import digest
from slowcase.model.measurements import describe
from slowcase.running import sweeps
from slowcase.running.jupyter import Limits
from slowcase.site import ownership

# How much of the notebook's name, and of the swept values, goes into the name of a sweep's page.
MAX_NAME_LENGTH = 100
MAX_VALUES_LENGTH = 60


@dataclass(frozen=True)
class Job:
    """One notebook with one set of parameters, for one page. Its paths are absolute."""

    notebook: Path
    folder: Path  # where it runs and is recorded
    parameters: dict[str, Any]
    page: str
    out: Path
    limits: Limits
    swept: dict[str, Any] = field(default_factory=dict)  # its place in a sweep
    # Without --resume, this is the command's mark, and the job keeps only what that command saved.
    restart_mark: str | None = None
    # A job in a sweep, or one that replays another recording, is quiet and is not set beside recordings.
    secondary: bool = False
    record: bool = False
    label: str | None = None
    needs_gpu: bool = False
    quiet: bool = False
    suffix: str = ""  # ends its page's name, if another notebook of its name has written to that folder

    @property
    def name(self) -> str:
        """The notebook's name."""
        return self.notebook.stem

    @property
    def replays(self) -> bool:
        """Whether the job is told to replay a recording, and so needs no GPU."""
        return self.parameters.get("source", "auto") not in ("auto", "live")

    @property
    def state(self) -> Path:
        """The folder that holds what the job has finished, for --resume."""
        return self.out / ownership.STATE / self.page


def _given(pairs: Sequence[Sequence[str]], source: str | None, known: Sequence[str]) -> dict[str, str]:
    """Return the text of each parameter that the command line gives, --source among them."""
    given: dict[str, str] = {}
    for name, text in pairs:
        if name not in known:
            raise unknown("parameter", name, dict.fromkeys(known))
        if given.setdefault(name, text) != text:
            raise UsageError(f"The parameter {name} is given twice, as {given[name]!r} and {text!r}.")
    if source and given.setdefault("source", source) != source:
        raise UsageError(f"The source cannot be both {source!r} and {given['source']!r}.")
    return given


def _check_source(investigation: Investigation, source: str, defaults: dict[str, Any]) -> None:
    labels = ["auto", "live", *catalog.recordings(investigation.name, investigation.folder)]
    if source not in labels:
        raise unknown(f"source for {investigation.name} called", source, labels)
    if source not in ("auto", "live") and "source" not in defaults:
        raise UsageError(f"{investigation.name} has no parameter called source, so it cannot be replayed.")


def _swept_page(name: str, swept: dict[str, Any], values: dict[str, Any]) -> str:
    """Return the name of the page for one run of a sweep.

    It is named after its values, so that it keeps its name when the sweep is reordered or extended.
    """
    words = "-".join(re.findall(r"[A-Za-z0-9_.]+", describe(swept) if swept else "defaults"))
    return f"{name[:MAX_NAME_LENGTH]}--{words[:MAX_VALUES_LENGTH]}--{digest(values)[:8]}"


def with_own_pages(jobs: Sequence[Job]) -> list[Job]:
    """Return the jobs with suffixes on their pages, so that two notebooks of one name share no page."""
    one_of_each = {job.notebook: job for job in jobs}
    suffixes = {path: ownership.suffix(job.out, job.name, path) for path, job in one_of_each.items()}
    return [
        replace(job, page=job.page + suffixes[job.notebook], suffix=suffixes[job.notebook]) for job in jobs
    ]


def plan(
    names: Sequence[str],
    pairs: Sequence[Sequence[str]],
    source: str | None,
    sweep: Path | None,
    out: Path,
    limits: Limits,
) -> list[Job]:
    """Return a job for each notebook that is named, or for each run of the sweep.

    `pairs` are the names and texts given with -p. With no `names`, the whole casebook is run.
    """
    chosen = catalog.choose(names)
    if not names and source not in (None, "auto", "live"):  # not every card has recorded the whole casebook
        recorded = [
            investigation
            for investigation in chosen
            if source in catalog.recordings(investigation.name, investigation.folder)
        ]
        chosen = recorded or chosen
    all_defaults = [parameters.defaults(notebooks.read(investigation.path)) for investigation in chosen]
    given = _given(pairs, source, [name for defaults in all_defaults for name in defaults])
    if sweep and len(chosen) > 1:
        raise UsageError("--sweep runs one notebook: name it.")
    points = sweeps.read(sweep, all_defaults[0]) if sweep else [{}]
    if twice := given.keys() & {name for point in points for name in point}:
        raise UsageError(f"The parameter {min(twice)} is given both in {sweep} and on the command line.")
    jobs = []
    for investigation, defaults in zip(chosen, all_defaults, strict=True):
        for label in {point.get("source", given.get("source", "auto")) for point in points}:
            _check_source(investigation, label, defaults)
        fixed = {
            name: parameters.convert(name, text, defaults[name])
            for name, text in given.items()
            if name in defaults
        }
        for point in points:
            values = fixed | point
            parameters.check_passable(values)
            page = _swept_page(investigation.name, point, values) if sweep else investigation.name
            job = Job(
                notebook=investigation.path,
                folder=investigation.folder,
                parameters=values,
                page=page,
                out=out.resolve(),
                limits=limits,
                swept=point,
                secondary=bool(sweep),
            )
            jobs.append(job)
    return jobs
