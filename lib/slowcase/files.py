"""Keep working files that survive a crash, with whole writes, forgiving reads, and digests."""

import glob
import hashlib
import json
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

DIGEST_LENGTH = 24  # hexadecimal digits


def write_atomically(path: Path, text: str, *, durable: bool = True) -> None:
    """Write a file so that a crash leaves the old one or the new one. If `durable`, a power cut does too."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.draft")
    try:
        with draft.open("w", encoding="utf-8", errors="replace") as file:
            file.write(text)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None  # a full disk names no file
    finally:
        draft.unlink(missing_ok=True)


def discard_drafts(*paths: Path) -> None:
    """Remove what killed writers of these files left. Only the holder of their lock may call this."""
    for path in paths:
        for draft in path.parent.glob(f".{glob.escape(path.name)}.????????.draft"):
            draft.unlink(missing_ok=True)


def read_json(path: Path) -> Any:
    """Read one of slowcase's own working files, or return None if it is missing or damaged."""
    with suppress(FileNotFoundError, ValueError):
        return json.loads(path.read_bytes())
    return None


def digest(value: Any) -> str:
    """Return a short hash of bytes, or of any other value by its JSON."""
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True, default=repr).encode()
    return hashlib.sha256(data).hexdigest()[:DIGEST_LENGTH]


def files_under(path: Path) -> list[Path]:
    """Return the file itself, or all that a folder holds but for hidden files and Python's caches."""
    if not path.is_dir():
        return [path]

    def is_hidden(file: Path) -> bool:
        return any(part.startswith((".", "__pycache__")) for part in file.relative_to(path).parts)

    return [file for file in sorted(path.rglob("*")) if file.is_file() and not is_hidden(file)]


def digest_path(path: Path) -> str | None:
    """Return a digest of the names and contents of `files_under(path)`, or None if one cannot be read."""
    with suppress(OSError):
        return digest([(file.name, digest(file.read_bytes())) for file in files_under(path)])
    return None
