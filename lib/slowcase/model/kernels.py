"""A kernel's launches in one shape, with what is known of its inside."""

from typing import Any, NotRequired, TypedDict

from slowcase.model.trace import Activity, Trace, short_name


class Launches(TypedDict):
    name: str
    count: int
    us: float
    blocks: int
    threads: int
    registers: int
    shared_bytes: int
    code: dict[str, Any] | None  # the summary of its machine code, and in "mix" its costly instructions
    counts: NotRequired[dict[str, float]]  # of what one launch's warps do: see assembly/patterns.py
    lines: NotRequired[
        dict[str, str]
    ]  # the source line of each count's, or costly instruction's, largest part
    unmeasured: NotRequired[str]  # why it has no counts


def of_trace(trace: Trace) -> list[tuple[Activity, Launches]]:
    """Longest first, each with its first launch."""
    found: dict[tuple[Any, ...], tuple[Activity, Launches]] = {}
    for work in (activity for activity in trace.activities if activity.kind == "kernel"):
        shape = {key: getattr(work, key) for key in ("blocks", "threads", "registers", "shared_bytes")}
        if (key := (work.name, *shape.values())) not in found:
            found[key] = work, Launches(name=short_name(work.name), count=0, us=0.0, code=None, **shape)  # type: ignore[typeddict-item]
        found[key][1]["count"] += 1
        found[key][1]["us"] += (work.end - work.start) / 1e3
    return sorted(found.values(), key=lambda pair: -pair[1]["us"])
