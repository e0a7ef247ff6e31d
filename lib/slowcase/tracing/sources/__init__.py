"""Read a file of any source as a `Step`.

Each source is a module with a `TraceSource` (source.py), and is listed in SOURCES. The first that detects a
file reads it.
"""

import gc
import json
import zlib
from pathlib import Path

from slowcase.errors import UsageError, first_line
from slowcase.markup import plain
from slowcase.model.step import Step
from slowcase.tracing.sources import saved, torch_profiler
from slowcase.tracing.sources.source import TraceSource, first_bytes, is_packed

SOURCES: list[TraceSource] = [torch_profiler.SOURCE, saved.SOURCE]
HEAD = 1 << 16
LONGEST_CAUSE = 300


def starts_a_trace(head: bytes) -> bool:
    """Say whether a file that starts so is a trace or a saved profile, and not a file of results."""
    source = next((source for source in SOURCES if source.detects(head)), None)
    return saved.is_a_profile(head) if source is saved.SOURCE else source is not None


def is_trace(path: str) -> bool:
    """Say whether a file is for `profile`, by its start alone. No file of results is packed."""
    if path == "-" or not Path(path).is_file():
        return False
    return is_packed(Path(path)) or starts_a_trace(first_bytes(Path(path), HEAD))


def read(path: Path) -> Step:
    """Return the step that a file holds."""
    was_enabled = gc.isenabled()
    gc.disable()  # it would walk the millions of new objects again and again
    try:
        head = first_bytes(path, HEAD)
        # A trace of torch's may have long metadata before anything that marks it.
        return next((source for source in SOURCES if source.detects(head)), torch_profiler.SOURCE).read(path)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or f"its gzip is broken or cut short: {error}"
    except UsageError as error:
        cause = str(error)
    except json.JSONDecodeError as error:
        cause = f"it is not JSON, or is cut short: {error}"
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        cause = f"it is not laid out as a trace of torch's profiler is ({first_line(error)})"
    finally:
        if was_enabled:
            gc.enable()
    raise UsageError(plain(f"Cannot read {path}: {cause[:LONGEST_CAUSE]}."))
