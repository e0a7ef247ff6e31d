"""Turn a finished live run into a recording, and never lose the one that it replaces."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from nbformat import NotebookNode

from slowcase.casebook import catalog, fingerprints, migrations, protocols, recording, staleness
from slowcase.files import digest, write_atomically
from slowcase.lab import protocol, used_files
from slowcase.running.jobs import Job
from slowcase.site.summaries import Run

WORKBENCH = Path(__file__).resolve().parents[1]  # which counts by its protocol instead


def _portable_name(path: Path, folder: Path) -> str:
    """Return a name by which another machine finds the file, and which says nothing of this machine."""
    for start in range(len(path.parts) - 1, 0, -1):
        name = "/".join(path.parts[start:])
        located = fingerprints.locate(name, folder)
        if located and located.samefile(path) and (name != path.name or path.parent == folder or start == 1):
            return name
    nearby = len(Path(os.path.commonpath([path, folder])).parts) > 2
    return (
        os.path.relpath(path, folder) if nearby and not fingerprints.locate(path.name, folder) else path.name
    )


def _cells_up_to(run: Run, last_cell: int) -> list[NotebookNode]:
    return [cell for cell in run.notebook.cells if 0 < (cell.get("execution_count") or 0) <= last_cell]


def _own_files(job: Job, run: Run, saved: Path, last_cell: int) -> dict[str, str]:
    """Return the fingerprints of the user's code that the cells up to `last_cell` import or name."""
    text = " ".join(cell.source for cell in _cells_up_to(run, last_cell))
    named = (job.folder / word for word in re.findall(r"[\w./-]+", text) if len(word) < 200)
    files = {path: False for path in named if path.suffix in {".py", *fingerprints.DEVICE_CODE}}
    return {
        _portable_name(path.resolve(), job.folder): "edited in use"
        if edited
        else str(fingerprints.of_path(path))
        for path, edited in sorted((files | used_files.used_in_measuring(saved)).items())
        if path.is_file() and not path.resolve().is_relative_to(WORKBENCH)
    }


def _measurements(run: Run) -> dict[str, list[recording.Json]]:
    """Return the run's measurements by section. One race that was run on several sets of cases is joined."""
    sections: dict[str, list[recording.Json]] = {}
    entries: dict[Any, recording.Json] = {}
    for measurement in run.journal.measurements:
        section, entry = measurement["section"], measurement["entry"]
        key = section, entry["name"], recording.frozen(entry["arguments"])
        if key not in entries:
            entries[key] = entry
            sections.setdefault(section, []).append(entry)
        elif section == "races":
            entries[key]["cases"] += entry["cases"]
    return sections


def _recording_of(job: Job, run: Run, request: protocol.Request) -> recording.Recording:
    """Return the run's recording. Raises a ValueError where a replay would."""
    labs = run.journal.labs
    head = {
        "format": migrations.FORMAT,
        "name": job.name,
        "date": request.began,
        "machine": labs[0]["machine"],
    }
    made = recording.from_json(head | _measurements(run))
    made.parameters = {name: value for name, value in request.parameters.items() if name != "source"}
    last = max((measurement["cell"] for measurement in run.journal.measurements), default=0)
    code = staleness.code(_cells_up_to(run, last))
    made.code = recording.MeasuredCode(len(code), fingerprints.of_statements(code))
    made.protocols = protocols.used_by(made)
    made.sources = _own_files(job, run, Path(request.saved), last)
    for lab in labs:
        made.sources |= lab["sources"]
    return made


def _keep_replaced(path: Path, text: str, kept: Path) -> None:
    data = path.read_bytes()  # an editor may have saved it as UTF-16
    old = data.decode(json.detect_encoding(data), errors="replace")
    if old == text:  # as on --resume
        return
    if kept.exists():
        kept.replace(kept.with_suffix(f".{digest(kept.read_bytes())[:8]}.json"))
    write_atomically(kept, old)
    print(f"{path.parent.name}: replacing a recording, which is kept as {kept}", file=sys.stderr)


def record(job: Job, run: Run, request: protocol.Request) -> Path | None:
    """Write the run's recording, and return its path. If it cannot be recorded, set its problem instead."""
    if not run.journal.labs:
        run.problem = "there is nothing to record: pass the parameter `source` to an sc.Lab"
    elif run.lost:
        run.problem = "it was not recorded, since a case crashed or hung"
    elif others := {lab["name"] for lab in run.journal.labs} - {job.name}:
        run.problem = f"its Lab is called {min(others)!r}, but to be recorded it needs the notebook's name"
    else:
        try:
            made = _recording_of(job, run, request)
            text = recording.checked_text(made)
        except (ValueError, RecursionError) as error:
            run.problem = f"it was not recorded, since a replay would refuse it: {error}"
            return None
        card = "-".join(re.findall(r"[a-z0-9]+", run.journal.labs[0]["machine"]["name"].lower()))
        run.journal.label = job.label or re.sub(r"^(nvidia|amd)-", "", card)
        path = catalog.recording_path(job.name, run.journal.label, job.folder)
        if path.exists():
            _keep_replaced(path, text, job.out / f"{job.page}--{run.journal.label}.previous.json")
        recording.write(path, made)
        return path
    return None
