"""Saving each live measurement as it ends, so that another process can go on from there."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from slowcase.errors import Crashed, UsageError, first_line
from slowcase.files import digest, read_json, write_atomically
from slowcase.lab import protocol, used_files

PREFIX = "measured-"


def count() -> int:
    """Return how many measurements earlier processes have left for this one."""
    request = protocol.request()
    return len(list(Path(request.saved).glob(f"{PREFIX}*.json"))) if request else 0


def _gpu_fault() -> str | None:
    """Return the error that has left the GPU unusable, if there is one.

    After an illegal access or a failed assertion, every CUDA call fails until the process ends.
    """
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        return first_line(error)
    return None


def measure_once(what: str, identity: Any, measure: Callable[[], Any]) -> Any:
    """Return what an earlier process saved for this measurement, or else call `measure` and save that.

    `what` names the measurement in messages, and with `identity` tells it from the others. `measure` must
    return what JSON can hold. If it leaves the GPU unusable, this process ends.
    """
    run = protocol.folder()
    request = protocol.request()
    if not run or not request:
        return measure()
    key = digest([what, identity])
    if key in request.lost:
        raise Crashed(request.lost[key])
    path = Path(request.saved) / f"{PREFIX}{key}.json"
    if saved := read_json(path):
        return saved["value"]
    if fault := _gpu_fault():
        raise UsageError(f"Code before {what} left the GPU unusable: {fault}")

    def announce(fault: str | None) -> None:
        marker = protocol.InProgress(key, what, fault)
        write_atomically(run / protocol.IN_PROGRESS, json.dumps(vars(marker)), durable=False)

    announce(None)
    try:
        value = measure()
    finally:
        if fault := _gpu_fault():
            announce(" ".join([f"{fault}.", *getattr(sys.exception(), "__notes__", ())]))
            os._exit(1)  # the notebook could catch an exception; the command starts a fresh process
        (run / protocol.IN_PROGRESS).unlink(missing_ok=True)
    used_files.note_a_measurement()
    write_atomically(path, json.dumps({"value": value}))
    return value
