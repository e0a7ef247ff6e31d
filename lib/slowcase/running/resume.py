"""What a job has finished so far, and whether that still holds here and now."""

import json
import platform
import re
import secrets
import shutil
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from slowcase.casebook import catalog, notebooks, parameters, recording
from slowcase.files import digest, digest_path, read_json, write_atomically
from slowcase.gpu.cards import Card
from slowcase.lab import used_files
from slowcase.lab.protocol import Request
from slowcase.running.jobs import Job
from slowcase.site.summaries import Summary


@cache
def _processor() -> str:
    with suppress(OSError):
        processors = Path("/proc/cpuinfo").read_text()
        if model := re.search(r"^(model name|CPU part)\s*:(.*)", processors, re.MULTILINE):
            return model[2].strip()
    return platform.machine()


@cache
def _packages() -> str:
    """Return a digest of the installed versions, which the names of the packages' records hold."""
    folders = [Path(folder) for folder in sys.path if not folder.endswith("_vendor")]  # setuptools adds one
    installed = [path for folder in folders for path in folder.glob("*.dist-info")]
    installed += Path(sys.prefix).glob("conda-meta/*")
    return digest([sys.version, sorted({path.name for path in installed})])


class Saved:
    """What one job has saved for --resume. Use it only with the job's lock held, except for the two hints."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._record = job.state / "conditions.json"
        self._finished = job.state / "finished.json"

    def card_hint(self) -> str | None:
        """Return the kind of card that the job was begun on, if any."""
        return (read_json(self._record) or {}).get("conditions", {}).get("GPU")  # type: ignore[no-any-return]

    def finished_hint(self) -> bool:
        """Say whether the job has been finished, without checking that its page still holds."""
        return self._finished.exists()

    def clear(self) -> None:
        """Drop all that the job has saved."""
        self._record.unlink(missing_ok=True)  # first, so that a kill part way leaves nothing that counts
        shutil.rmtree(self._job.state, ignore_errors=True)

    def open(self, card: Card | None) -> tuple[Request, list[str]]:
        """Begin or resume the job on this card.

        Return the notebook's request, which says where the measurements are kept, and what has changed, if
        that meant dropping them.
        """
        job = self._job
        notebook = notebooks.read(job.notebook)
        code = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
        values = parameters.defaults(notebook) | job.parameters
        conditions: dict[str, Any] = {
            "notebook": digest([str(job.notebook), code]),
            "parameters": digest(values),
            "label": job.label,
            "packages": _packages(),
            "CPU": _processor(),
            "GPU": card.kind if card else None,
        }
        record = read_json(self._record)
        changed = []
        edited_files = None  # those that have been edited; it stays None if there is nothing to resume
        if record and job.restart_mark in (None, record["mark"]):
            edited_files = used_files.changed(job.state / record["folder"])
            changed = [
                f"the {name}" for name in conditions if conditions[name] != record["conditions"].get(name)
            ]
            changed += edited_files or []
        if changed or edited_files is None:
            self.clear()
            # A new folder, since the kernel of a killed command can outlive it and go on writing.
            record = {"folder": secrets.token_hex(4), "mark": job.restart_mark, "began": recording.now()}
            write_atomically(self._record, json.dumps(record | {"conditions": conditions}))
        folder = str(job.state / record["folder"])
        request = Request(
            str(job.notebook),
            folder,
            record["began"],
            parameters=values,
            needs_gpu=job.needs_gpu,
            records=job.record,
        )
        return request, changed

    def was_busy(self, now: bool) -> bool:
        """Note whether the card is shared `now`, and say whether it was at any of the job's starts."""
        marker = self._job.state / "busy"
        if now:
            marker.touch()
        return marker.exists()

    def page_inputs(self) -> str:
        """Return a digest of what the page depends on beyond its measurements."""
        job = self._job
        files = [job.notebook, catalog.reported(job.name, job.folder)]
        if not job.record:
            files += catalog.recordings(job.name, job.folder).values()
        return digest([job.record, [digest_path(file) for file in files if file]])

    def finished(self) -> Summary | None:
        """Return the summary, if the job's page is complete and would come out the same."""
        done = read_json(self._finished)
        if (
            done
            and done["inputs"] == self.page_inputs()
            and all(Path(path).exists() for path in done["files"])
        ):
            return Summary(**done["summary"])
        self._finished.unlink(missing_ok=True)
        return None

    def finish(self, summary: Summary, inputs: str, written: list[Path]) -> None:
        """Note that the job is complete, for as long as `inputs` hold and the `written` files exist."""
        files = list(map(str, written))
        write_atomically(
            self._finished, json.dumps({"inputs": inputs, "files": files, "summary": vars(summary)})
        )
