"""What a source of traces is, and what the sources share."""

import gzip
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from slowcase.errors import UsageError
from slowcase.model.step import Step

MAX_BYTES = 1 << 30
TOO_LARGE = f"it is larger than {MAX_BYTES >> 30} GiB, unpacked. Record fewer steps"
GZIP = b"\x1f\x8b"


@dataclass(frozen=True)
class TraceSource:
    """A kind of file that can be profiled."""

    detects: Callable[[bytes], bool]  # is given the file's first 64 KiB, unpacked
    read: Callable[[Path], Step]  # raises a UsageError whose text goes on from "Cannot read FILE:"


def is_packed(path: Path) -> bool:
    """Say whether the file is gzipped."""
    with path.open("rb") as file:
        return file.read(len(GZIP)) == GZIP


def first_bytes(path: Path, most: int) -> bytes:
    """Return the start of the file, unpacked."""
    with gzip.open(path) if is_packed(path) else path.open("rb") as file:
        return file.read(most)


def decoded(data: bytes) -> str:
    """Return the text of a JSON file, in whichever encoding it was saved."""
    return data.decode(json.detect_encoding(data), errors="replace")


def whole_text(path: Path) -> str:
    """Return all of a JSON file, unpacked, unless it is too large."""
    if path.stat().st_size > MAX_BYTES:
        raise UsageError(TOO_LARGE)
    data = first_bytes(path, MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise UsageError(TOO_LARGE)
    return decoded(data)
