"""Why the GPU idles. The step is played again without each kind of the host's pieces in turn."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import pairwise

from slowcase.model import step
from slowcase.model.step import ALLOCATING, COMPILING, HOST_CODE, LAUNCH_BOUND, SYNCHRONIZATION, UPLOAD, Stall
from slowcase.model.trace import Trace
from slowcase.tracing.host import Host, Piece

REMOVED_IN_TURN = (COMPILING, ALLOCATING, HOST_CODE, UPLOAD, SYNCHRONIZATION)
QUEUED_GAP_NS = 1000
MOST_DISPATCH = 1.25  # times the traced time; a host's speed drifts


def _gpu_time(trace: Trace) -> tuple[Counter[int], float]:
    """What each launch adds to the GPU's time line, and the gaps that no launch record explains."""
    calls = {call.number: call for call in trace.calls}
    added, unexplained, free = Counter[int](), 0, None
    for activity in sorted(trace.activities, key=lambda activity: activity.start):
        free = activity.start if free is None else free
        gap, call = max(0, activity.start - free), calls.get(activity.launch)
        if not call:
            unexplained += gap
        elif call.end > free:  # it was not yet queued, so the gap is the host's
            gap = min(gap, QUEUED_GAP_NS)
        added[activity.launch] += gap + max(0, activity.end - max(free, activity.start))
        free = max(free, activity.end)
    return added, unexplained


def _play(pieces: Sequence[Piece], dispatch: float, without: Collection[str] = ()) -> float:
    """The step's length, if launching takes `dispatch` times as long as it did."""
    host = gpu = 0.0
    for reason, ns, _, _, waits, gpu_ns in pieces:
        if reason not in without:
            host = max(host, gpu) if waits else host
            host += ns * dispatch if reason == LAUNCH_BOUND else ns
        if gpu_ns:
            gpu = max(host, gpu) + gpu_ns
    return max(host, gpu)


def _dispatch_that_fits(pieces: Sequence[Piece], wall_ns: float) -> float:
    """The profiler's cost falls on each operator, so on launching, and hardly on the rest."""
    low, high = 0.0, MOST_DISPATCH
    for _ in range(10):
        middle = (low + high) / 2
        low, high = (low, middle) if _play(pieces, middle) > wall_ns else (middle, high)
    return low


def _stalls(pieces: Sequence[Piece], lost: dict[str, float], idle_ns: float) -> list[Stall]:
    """Each reason's loss is shared among its places. What is left of the idle time is the launches'."""
    scale = min(1.0, idle_ns / (sum(lost.values()) or 1))
    by_place: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    totals: dict[str, float] = defaultdict(float)
    copied = None
    for piece in (piece for piece in pieces if piece.reason in lost):
        key = piece.reason, piece.where, piece.what
        if piece.gpu_ns or key != copied:  # a copy and the wait after it are one stall
            by_place[key].append(weight := 1 if piece.waits and piece.reason != ALLOCATING else piece.ns)
            totals[piece.reason] += weight
        copied = key if piece.gpu_ns else None
    stalls = [
        Stall(*key, len(weights), scale * lost[key[0]] * sum(weights) / (totals[key[0]] or 1) / 1e3)
        for key, weights in by_place.items()
    ]
    if lost.get(step.NOT_SHOWN):
        stalls.append(Stall(step.NOT_SHOWN, "", "", 1, scale * lost[step.NOT_SHOWN] / 1e3))
    stalls.append(Stall(LAUNCH_BOUND, "", "", 1, max(0.0, idle_ns / 1e3 - sum(stall.us for stall in stalls))))
    return sorted(stalls, key=lambda stall: -stall.us)


def on_gpu(
    trace: Trace, host: Host, span: tuple[int, int], busy_ns: float, wall_ns: float | None
) -> list[Stall]:
    """`wall_ns` is from calls that were not traced, if there were any."""
    added, unexplained = _gpu_time(trace)
    pieces = list(host.on_gpu(added, *span))
    last = max((number for number, piece in enumerate(pieces) if piece.gpu_ns), default=0)
    blamed = [
        piece for number, piece in enumerate(pieces) if number <= last or piece.reason != SYNCHRONIZATION
    ]
    dispatch = _dispatch_that_fits(pieces, wall_ns) if wall_ns else 1.0
    present = [reason for reason in REMOVED_IN_TURN if any(piece.reason == reason for piece in pieces)]
    lengths = [_play(pieces, dispatch, present[:count]) for count in range(len(present) + 1)]
    lost = {
        reason: before - after for reason, (before, after) in zip(present, pairwise(lengths), strict=True)
    }
    idle = (wall_ns or span[1] - span[0]) - busy_ns
    # Idle time beyond the slowed host's is none: the kernels took longer, at a lower clock say.
    traced = max(span[1], *(activity.end for activity in trace.activities)) - span[0] - busy_ns
    unexplained += max(0, idle - MOST_DISPATCH * max(0, traced + host.untraced_ns))
    return _stalls(blamed, lost | {step.NOT_SHOWN: unexplained}, idle)


def on_cpu(pieces: Sequence[Piece], scale: float, idle_ns: float) -> list[Stall]:
    lost = {
        reason: scale * sum(piece.ns for piece in pieces if piece.reason == reason)
        for reason in (COMPILING, HOST_CODE)
    }
    return _stalls(pieces, lost, idle_ns)
