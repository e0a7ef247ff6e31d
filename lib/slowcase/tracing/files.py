"""A file from torch's profiler, plain or gzipped, as a Step."""

import gc
import gzip
import json
import re
import zlib
from pathlib import Path

from slowcase.casebook import recording
from slowcase.errors import UsageError, counted, first_line
from slowcase.model import chrome, datasheets
from slowcase.model.step import Step
from slowcase.model.trace import Trace
from slowcase.reading.quotes import plain
from slowcase.tracing import places
from slowcase.tracing.summary import summarize

MAX_BYTES = 1 << 30
TOO_LARGE = f"it is larger than {MAX_BYTES >> 30} GiB, unpacked. Record fewer steps"
GZIP, HEAD = b"\x1f\x8b", 1 << 16
MARKS = r'"(traceEvents|schemaVersion|deviceProperties)"\s*:|"ph"\s*:\s*"|"format":\d,"name":"\(profile\)"'
PROBE = "profile"  # the name that a recording keeps a Step under
SAVED = "(profile)"  # and of a recording that has nothing else


def is_trace(path: str) -> bool:
    """By how it starts, so that another tool's results are not read twice."""
    if path == "-" or not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        head = file.read(HEAD)
    text = head.decode(json.detect_encoding(head), errors="replace")
    return head.startswith(GZIP) or bool(re.search(MARKS, text))


def _text(path: Path) -> str:
    with path.open("rb") as file:
        is_packed, size = file.read(2) == GZIP, file.seek(0, 2)
        if size > MAX_BYTES:
            raise UsageError(TOO_LARGE)
        file.seek(0)
        data = (gzip.GzipFile(fileobj=file) if is_packed else file).read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise UsageError(TOO_LARGE)
    return data.decode(json.detect_encoding(data), errors="replace")


def _limits(trace: Trace, step: Step) -> list[str]:
    """What this trace cannot show."""
    notes = ["The profiler slowed the host, so the wall time and the idle time are upper bounds."]
    if step.steps > 1:
        notes.append(f"The times are totals over the trace's {counted(step.steps, 'step')}.")
    if not trace.operators:
        notes.append("It has none of torch's operators: record CPU activity too.")
    elif not any(operator.arguments for operator in trace.operators):
        notes.append("It has no shapes, so no operator has a floor: record with record_shapes=True.")
    if trace.frames:
        notes.append("A place in it is the line of a function's def, not that of the call.")
    else:
        notes.append("It has no stacks, so no lines or modules: record with with_stack=True.")
    if not step.on_gpu:
        notes.append(
            "It has no work on a GPU, so this is of the CPU's operators, whose ceilings are unknown."
        )
    elif not step.ceilings:
        notes.append(f"The ceilings of {step.device} are unknown, so no operator has a floor.")
    if lost := step.lost_launches:
        notes.append(f"{lost:,} launches have no record of their work, so the GPU was busier than it seems.")
    return notes


def _launches_without_work(trace: Trace) -> int:
    done = {activity.launch for activity in trace.activities}
    return sum(
        "Launch" in call.name and "HostFunc" not in call.name and call.number not in done
        for call in trace.calls
    )


def _step(text: str) -> Step:
    if not text.strip():
        raise UsageError("it is empty")
    if re.match(r'\s*\{\s*"format"', text):
        saved = [
            probe for probe in recording.from_json(json.loads(text)).probes if probe["name"].startswith(PROBE)
        ]
        if len(saved) != 1:
            raise UsageError(f"it is a recording with {counted(len(saved), 'profile')}, not one")
        return Step.from_json(saved[0]["value"])
    trace = chrome.loads(text)
    if not (trace.activities or trace.operators):
        raise UsageError("it has no kernels and none of torch's operators")
    step = summarize(trace, places.of_trace(trace))
    if not step.wall_us:
        raise UsageError("nothing in it took any time")
    step.device, step.host_is_traced = plain(step.device), True
    step.steps = len({span.name for span in trace.ranges if span.name.startswith("ProfilerStep#")})
    step.lost_launches = _launches_without_work(trace)
    step.ceilings = datasheets.ceilings(step.device)
    step.notes += _limits(trace, step)
    return step


def read(path: Path) -> Step:
    was_enabled = gc.isenabled()
    gc.disable()  # it would walk the millions of new objects again and again
    try:
        return _step(_text(path))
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
    raise UsageError(plain(f"Cannot read {path}: {cause[:300]}."))
