"""Write edited files as one diff that `git apply` takes."""

import difflib
import io
import os
from collections.abc import Mapping
from pathlib import Path

NO_LAST_NEWLINE = b"\n\\ No newline at end of file\n"


def folder_for(files: Mapping[Path, bytes]) -> Path:
    """Return the folder in which the diff applies: this one, unless a file lies outside it."""
    here = Path.cwd().resolve()
    if all(path.is_relative_to(here) for path in files):
        return here
    return Path(os.path.commonpath([path.parent for path in files]))


def unified(files: Mapping[Path, bytes], folder: Path) -> bytes:
    """Return the diff from the real files to these contents."""
    lines: list[bytes] = []
    for path, contents in sorted(files.items()):
        name = os.fsencode(path.relative_to(folder))
        name += b"\t" if b" " in name else b""  # which tells git where a name with spaces ends
        # With no "diff --git" line, git takes the names from the folder that it runs in, not the root.
        old, new = (io.BytesIO(text).readlines() for text in (path.read_bytes(), contents))
        lines += difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + name, b"b/" + name)
    return b"".join(line if line.endswith(b"\n") else line + NO_LAST_NEWLINE for line in lines)
