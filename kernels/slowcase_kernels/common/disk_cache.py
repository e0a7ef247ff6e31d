"""Keep what was compiled on disk. A file is named by the digest of its bytes, so that damage shows."""

import atexit
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

_elsewhere: dict[Path, Path] = {}  # the folders that could not be written, and where their files went


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


@cache
def _scratch() -> Path:
    """Return a folder that lasts as long as this process."""
    folder = tempfile.mkdtemp(prefix="slowcase-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _keep(draft: Path, folder: Path) -> Path:
    """Put a file into the folder under its digest, by a rename, so that nobody sees half of it."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as unseen:
        name = _digest(draft.read_bytes()) + draft.suffix
        return Path(shutil.copy(draft, unseen)).replace(folder / name)


def cached_file(key: str, suffix: str, build: Callable[[Path], object]) -> Path:
    """Return the file that `build` writes for this key. It is built once, and again if it is damaged."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "slowcase"
    folder = home / _digest(key.encode())
    with suppress(OSError):
        for path in _elsewhere.get(folder, folder).glob(f"*{suffix}"):
            if path.is_file() and path.stem == _digest(path.read_bytes()):
                return path
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch) / f"draft{suffix}"
        build(draft)
        try:
            return _keep(draft, folder)
        except OSError:  # a home that is read-only or full
            _elsewhere[folder] = _scratch() / folder.name
            return _keep(draft, _elsewhere[folder])
