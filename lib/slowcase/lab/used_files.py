"""Which of the user's own files a notebook has used: modules, and the device code beside them.

If one has changed, a recording is stale, and a resumed run keeps nothing. Installed packages count by their
versions instead.
"""

import json
import math
import re
import sys
import time
from collections.abc import Iterable
from functools import cache
from itertools import islice
from pathlib import Path

from slowcase.casebook.fingerprints import DEVICE_CODE, GENERATED
from slowcase.files import digest_path, read_json, write_atomically
from slowcase.lab import protocol

USED = "used-files.json"
USED_IN_MEASURING = "used-in-measuring.json"  # how many of those had come into use by the last measurement
_STANDARD_LIBRARY = str(Path(json.__file__).parents[1])
_NOT_THE_USERS = re.compile(rf"/((site|dist)-packages|\.cache|torchinductor[^/]*)/|{GENERATED.pattern}")
_seen: set[str] = set()
_imported_at: dict[str, float] = {}


class ImportClock:
    """A finder for sys.meta_path that finds nothing, and notes when each module was asked for."""

    @staticmethod
    def find_spec(name: str, *_: object, **__: object) -> None:
        """Note the time, and leave the module to the other finders."""
        _imported_at[name] = time.time()


@cache
def device_code_in(folder: Path) -> list[Path]:
    """Return the files of device code in a folder, as they were when this was first asked."""
    return [path for path in folder.glob("*") if path.suffix in DEVICE_CODE]


@cache
def _holds_packages(folder: Path) -> bool:
    """Say whether packages are installed in this folder, as after `pip install --target`."""
    return str(folder) in sys.path and folder != Path.cwd() and any(folder.glob("*.dist-info"))


def _newly_imported() -> Iterable[tuple[Path, bool]]:
    """Yield each of the user's files that is newly in use, and whether it was edited after its import."""
    for name in sys.modules.copy().keys() - _seen:
        _seen.add(name)
        # Through __dict__, since a lazy module answers any attribute by importing.
        file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
        if not isinstance(file, str) or file.startswith(_STANDARD_LIBRARY) or _NOT_THE_USERS.search(file):
            continue
        path = Path(file)
        if path.is_absolute() and path.is_file() and not any(map(_holds_packages, path.parents)):
            yield path, _imported_at.get(name, math.inf) < path.stat().st_mtime <= time.time()
            yield from ((beside, False) for beside in device_code_in(path.parent))


def update(more: Iterable[Path] = ()) -> None:
    """Note the files that have come into use, and `more`. Each counts as it was when first used."""
    if request := protocol.request():
        record = Path(request.saved) / USED
        known = read_json(record) or {}
        new = {
            str(path): "edited in use" if edited else digest_path(path)
            for path, edited in (dict.fromkeys(more, False) | dict(_newly_imported())).items()
            if edited or str(path) not in known
        }
        if new or not record.exists():
            write_atomically(record, json.dumps(known | new))


def listed(saved: Path) -> dict[Path, bool]:
    """Return each file that was used, in the order of their first uses, and whether it differs now."""
    return {
        Path(path): digest_path(Path(path)) != then for path, then in (read_json(saved / USED) or {}).items()
    }


def note_a_measurement() -> None:
    """Note that the files in use so far could have affected a measurement."""
    update()
    if request := protocol.request():
        count = len(read_json(Path(request.saved) / USED))
        if read_json(Path(request.saved) / USED_IN_MEASURING) != count:
            write_atomically(Path(request.saved) / USED_IN_MEASURING, str(count))


def used_in_measuring(saved: Path) -> dict[Path, bool]:
    """Return those of the `listed` files that were in use by the last measurement."""
    return dict(islice(listed(saved).items(), read_json(saved / USED_IN_MEASURING) or 0))


def changed(saved: Path) -> list[str] | None:
    """Return the names of the files that differ now, or None if the record itself is missing."""
    if read_json(saved / USED) is None:
        return None
    return sorted(path.name for path, differs in listed(saved).items() if differs)
