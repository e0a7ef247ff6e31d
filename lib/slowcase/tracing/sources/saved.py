"""A profile that slowcase has saved, or a recording that holds just one."""

import json
import re
from pathlib import Path

from slowcase.casebook import recording
from slowcase.errors import UsageError, counted
from slowcase.model.step import Step
from slowcase.tracing.sources.source import TraceSource, decoded, whole_text

A_RECORDING = r'\s*\{\s*"format"\s*:'
A_SAVED_PROFILE = rf'{A_RECORDING}\s*\d+,\s*"name"\s*:\s*"{re.escape(recording.SAVED_PROFILE)}"'


def _detects(head: bytes) -> bool:
    return bool(re.match(A_RECORDING, decoded(head)))


def is_another_recording(head: bytes) -> bool:
    """Say whether it is a recording of a notebook or a race, which is first of all a file of results."""
    return _detects(head) and not re.match(A_SAVED_PROFILE, decoded(head))


def _read(path: Path) -> Step:
    data = json.loads(whole_text(path))
    try:
        profiles = recording.from_json(data).profiles
    except ValueError as error:
        raise UsageError(str(error)) from None
    if len(profiles) != 1:
        raise UsageError(f"it is a recording with {counted(len(profiles), 'profile')}, not one")
    return profiles[0].value


SOURCE = TraceSource(_detects, _read)
