"""Whose a file in the output folder is: ours or not, and which notebook's."""

import json
import os
import re
from pathlib import Path

from slowcase.errors import UsageError
from slowcase.files import digest, read_json, write_atomically
from slowcase.site import pages

STATE = ".state"
OWNERS = f"{STATE}/.owners.json"
# Every release has written these two lines into each page's head.
SIGNATURE = b"""img-src data:; style-src 'unsafe-inline'">\n<link rel="icon" href="data:,">"""
HEAD_BYTES = 1000  # how far into a page the signature is looked for
MAX_FOLDER_LENGTH = 30  # of the source's folder, as it stands in a suffix


def not_ours(path: Path) -> UsageError:
    """Return the error for a file that is in the way, and that slowcase did not write."""
    return UsageError(f"{path} is not a file that slowcase wrote. Move it, or choose another --out.")


def _is_our_page(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return SIGNATURE in file.read(HEAD_BYTES)


def check(out: Path, name: str) -> None:
    """Raise if writing this page could replace someone else's file."""
    page, kept, executed = (out / f"{name}.{end}" for end in ("html", "previous.html", "executed.ipynb"))
    for path in (page, kept):
        if path.exists() and not _is_our_page(path):
            raise not_ours(path)
    has_run = page.exists() or (out / STATE / name).exists()
    if executed.exists() and not has_run:
        raise not_ours(executed)


def suffix(out: Path, name: str, source: Path) -> str:
    """Return what ends the names of this source's pages, and enter the source as their owner.

    It is empty, unless another source of the same name came first.
    """
    out = out.resolve()
    source = source.resolve()
    place = os.path.relpath(source, out)  # so that a project can be moved with its pages
    with pages.lock(out, ".owners"):
        owners = read_json(out / OWNERS) or {}
        folder = re.sub(r"[^\w.-]+", "_", source.parent.name)[:MAX_FOLDER_LENGTH]
        by_folder = f"--{folder}-{digest(place)[:6]}"
        if owners.get(name) == place:
            return ""
        is_taken = name in owners and (out / owners[name]).exists()
        ending = by_folder if is_taken or name + by_folder in owners else ""
        write_atomically(out / OWNERS, json.dumps(owners | {name + ending: place}))
    return ending
