"""How much of the host's memory a script has taken."""

import resource
import sys


def peak_bytes() -> int:
    """Return the most memory that this process has held so far."""
    unit = 1 if sys.platform == "darwin" else 1024  # macOS counts in bytes, and Linux in KiB
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
