"""Rules about a launch's shape: how much of the card it fills."""

import math
from collections.abc import Iterator

from slowcase.errors import counted
from slowcase.explaining.finding import Finding
from slowcase.explaining.gap import Pair
from slowcase.explaining.rules import code
from slowcase.model.kernels import Launches

MOST_BLOCKS, RESERVED_SHARED_BYTES = 32, 1024  # on an SM, and for each block
FULL, LOW_OCCUPANCY = 0.85, 0.26


def _blocks_on_an_sm(kernel: Launches, limits: dict[str, int]) -> tuple[int, str]:
    """With what allows no more."""
    threads = -(-kernel["threads"] // 32) * 32 or 32
    allowed = {
        "the size of its blocks": min(MOST_BLOCKS, limits["threads"] // threads),
        "its registers": limits["registers"] // (threads * -(-kernel["registers"] // 8) * 8 or 1),
        "its shared memory": limits["shared_bytes"] // (kernel["shared_bytes"] + RESERVED_SHARED_BYTES),
    }
    limit = min(allowed, key=allowed.__getitem__)
    return max(1, allowed[limit]), limit


def occupancy(kernel: Launches, limits: dict[str, int]) -> float:
    """The share of an SM's threads that it could fill."""
    return _blocks_on_an_sm(kernel, limits)[0] * kernel["threads"] / limits["threads"]


def _waves(kernel: Launches, limits: dict[str, int]) -> tuple[int, int]:
    """How many waves a launch takes, and how many blocks make one."""
    on_one_sm, _ = _blocks_on_an_sm(kernel, limits)
    at_once = limits["sms"] * (on_one_sm if kernel["blocks"] > on_one_sm * limits["sms"] else 1)
    return max(1, -(-kernel["blocks"] // at_once)), at_once


def _fill(kernel: Launches, limits: dict[str, int]) -> float:
    return kernel["blocks"] / math.prod(_waves(kernel, limits))


def rows(kernel: Launches, limits: dict[str, int]) -> dict[str, str]:
    found = {
        "shape": f"{counted(kernel['blocks'], 'block')} of {kernel['threads']}",
        "uses": f"{kernel['registers']} registers, {kernel['shared_bytes']:,} B shared",
    }
    if limits and kernel["blocks"]:
        fill, at_most = _fill(kernel, limits), occupancy(kernel, limits)
        found["fills"] = f"{fill:.0%} of the SMs, at {at_most:.0%} theoretical occupancy"
    return found


def idle_sms(pair: Pair) -> Iterator[Finding]:
    kernel, rival = pair.kernel, pair.rival
    if not (kernel["blocks"] and (pair.is_alone or (rival and rival["blocks"]))):
        return
    (waves, at_once), fill = _waves(kernel, pair.limits), _fill(kernel, pair.limits)
    their_fill = _fill(rival, pair.limits) if rival else 1.0
    used = f"so it uses {fill:.0%} of the SMs" + (
        f", and {pair.rival_name}'s {their_fill:.0%}." if rival else "."
    )
    lost = kernel["us"] * (1 - fill / their_fill)
    if fill < FULL and waves == 1:
        text = f"launches {counted(kernel['blocks'], 'block')} on {at_once} SMs, {used}"
        yield Finding("too few blocks", text, lost, "", "Cut the work into more blocks.")
    elif fill < FULL:
        last = kernel["blocks"] - (waves - 1) * at_once
        text = f"has {last} of {at_once} blocks in the last of {waves} waves, {used}"
        yield Finding("last wave", text, lost, "", "Choose a tile whose blocks fill whole waves.")


def _threads_at_once(kernel: Launches, limits: dict[str, int]) -> float:
    """As a share of the SMs that it uses."""
    return min(
        occupancy(kernel, limits),
        -(-kernel["blocks"] // limits["sms"]) * kernel["threads"] / limits["threads"],
    )


def low_occupancy(pair: Pair) -> Iterator[Finding]:
    kernel, rival = pair.kernel, pair.rival
    has_large_tiles = code.of(kernel).get("matrix") or not code.of(kernel)  # which need few warps
    if not kernel["blocks"] or not (rival or pair.is_alone) or (pair.is_alone and has_large_tiles):
        return
    ours, theirs = (
        _threads_at_once(kernel, pair.limits),
        _threads_at_once(rival, pair.limits) if rival else 1.0,
    )
    if ours > (2 if rival else 1) * LOW_OCCUPANCY or theirs < 1.9 * ours:
        return
    text = "has low occupancy, with too few warps on an SM to hide its waits"
    if ours < occupancy(kernel, pair.limits):
        text += f": {counted(kernel['blocks'], 'block')} of {kernel['threads']} are all that it launches."
        remedy = "Launch more threads."
    else:
        text += f": it is held to {ours:.0%} by {_blocks_on_an_sm(kernel, pair.limits)[1]}."
        remedy = "Take less shared memory and fewer registers a block, or blocks of 128 threads or more."
    yield Finding("low occupancy", text, kernel["us"] * (1 - ours / theirs), "", remedy)
