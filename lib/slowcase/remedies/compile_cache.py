"""Clear up after a compiler that was interrupted. Each later compile would load its empty file, and fail."""

from contextlib import suppress

from slowcase.gpu import torch_internals

COMPILED = (".so", ".o", ".gch", ".cubin")
SYMPTOM = "file too short"  # the loader's words for an empty library
MENDED = "an interrupted compiler had left an empty file in torch's cache. It is gone now: restart Python"


def remove_empty_files(since: float = 0) -> None:
    """Remove those in torch.compile's cache that were made after that time."""
    for path in torch_internals.compilers_cache().rglob("*"):
        with suppress(OSError):
            if path.suffix in COMPILED and path.stat().st_size == 0 and path.stat().st_mtime >= since:
                path.unlink()
