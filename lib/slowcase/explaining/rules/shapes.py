"""Rules about a launch's shape: how much of the GPU it fills."""

import math
from collections.abc import Iterator

from slowcase.errors import counted
from slowcase.explaining import kinds
from slowcase.explaining.finding import Finding
from slowcase.explaining.pairs import Pair
from slowcase.explaining.rules.forms import of_each_kernel
from slowcase.model.kernels import Kernel, Limits

WARP = 32
MOST_BLOCKS = 32  # on an SM
RESERVED_SHARED_BYTES = 1024  # for each block
REGISTER_GRANULE = 8  # a thread's registers are allocated in multiples of this
FULL = 0.85  # of the SMs
LOW_OCCUPANCY, LOW_BESIDE_A_RIVAL = 0.26, 0.52
ABOUT_TWICE = 1.9


def _rounded_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple


def _blocks_on_an_sm(kernel: Kernel, limits: Limits) -> tuple[int, str]:
    """Return how many of the kernel's blocks fit on an SM, and the resource that allows no more."""
    threads = _rounded_up(kernel.threads, WARP) or WARP
    allowed = {
        "the size of its blocks": min(MOST_BLOCKS, limits.threads // threads),
        "its registers": limits.registers // (threads * _rounded_up(kernel.registers, REGISTER_GRANULE) or 1),
        "its shared memory": limits.shared_bytes // (kernel.shared_bytes + RESERVED_SHARED_BYTES),
    }
    resource = min(allowed, key=allowed.__getitem__)
    return max(1, allowed[resource]), resource


def occupancy(kernel: Kernel, limits: Limits) -> float:
    """Return the share of an SM's threads that the kernel could fill."""
    blocks, _ = _blocks_on_an_sm(kernel, limits)
    return blocks * kernel.threads / limits.threads


def _waves(kernel: Kernel, limits: Limits) -> tuple[int, int]:
    """Return how many waves a launch takes, and how many blocks make one."""
    on_one_sm, _ = _blocks_on_an_sm(kernel, limits)
    at_once = limits.sms * (on_one_sm if kernel.blocks > on_one_sm * limits.sms else 1)
    return max(1, math.ceil(kernel.blocks / at_once)), at_once


def _fill(kernel: Kernel, limits: Limits) -> float:
    """Return the share of the SMs' time in which they have one of the kernel's blocks."""
    return kernel.blocks / math.prod(_waves(kernel, limits))


def rows(kernel: Kernel, limits: Limits | None) -> dict[str, str]:
    """Return the table's rows about the kernel's launch."""
    table = {
        "shape": f"{counted(kernel.blocks, 'block')} of {kernel.threads}",
        "uses": f"{kernel.registers} registers, {kernel.shared_bytes:,} B shared",
    }
    if limits and kernel.blocks:
        fill, at_most = _fill(kernel, limits), occupancy(kernel, limits)
        table["fills"] = f"{fill:.0%} of the SMs, at {at_most:.0%} theoretical occupancy"
    return table


@of_each_kernel
def idle_sms(pair: Pair) -> Iterator[Finding]:
    """Find a grid that leaves SMs idle, throughout or in its last wave."""
    kernel, rival = pair.kernel, pair.rival
    if not (kernel.blocks and (pair.is_alone or (rival and rival.blocks))):
        return
    if (fill := _fill(kernel, pair.limits)) >= FULL:
        return
    waves, at_once = _waves(kernel, pair.limits)
    their_fill = _fill(rival, pair.limits) if rival else 1.0
    used = f"so it uses {fill:.0%} of the SMs"
    used += f", and {pair.rival_name}'s {their_fill:.0%}." if rival else "."
    lost = kernel.us * (1 - fill / their_fill)
    if waves == 1:
        text = f"launches {counted(kernel.blocks, 'block')} on {at_once} SMs, {used}"
        yield Finding(kinds.TOO_FEW_BLOCKS, text, lost, "Cut the work into more blocks.")
    else:
        last = kernel.blocks - (waves - 1) * at_once
        text = f"has {last} of {at_once} blocks in the last of {waves} waves, {used}"
        yield Finding(kinds.LAST_WAVE, text, lost, "Choose a tile whose blocks fill whole waves.")


def _achieved_occupancy(kernel: Kernel, limits: Limits) -> float:
    """Return the share of their threads that the kernel fills, on the SMs that it uses."""
    launched = math.ceil(kernel.blocks / limits.sms) * kernel.threads / limits.threads
    return min(occupancy(kernel, limits), launched)


@of_each_kernel
def low_occupancy(pair: Pair) -> Iterator[Finding]:
    """Find a kernel with too few warps on an SM."""
    kernel, rival = pair.kernel, pair.rival
    may_have_large_tiles = not kernel.code or bool(kernel.code.matrix)  # which need few warps
    if not kernel.blocks or not (rival or pair.is_alone) or (pair.is_alone and may_have_large_tiles):
        return
    ours = _achieved_occupancy(kernel, pair.limits)
    theirs = _achieved_occupancy(rival, pair.limits) if rival else 1.0
    if ours > (LOW_BESIDE_A_RIVAL if rival else LOW_OCCUPANCY) or theirs < ABOUT_TWICE * ours:
        return
    text = "has low occupancy, with too few warps on an SM to hide its waits"
    if ours < occupancy(kernel, pair.limits):
        text += f": {counted(kernel.blocks, 'block')} of {kernel.threads} are all that it launches."
        remedy = "Launch more threads."
    else:
        _, resource = _blocks_on_an_sm(kernel, pair.limits)
        text += f": it is held to {ours:.0%} by {resource}."
        remedy = "Take less shared memory and fewer registers a block, or blocks of 128 threads or more."
    yield Finding(kinds.LOW_OCCUPANCY, text, kernel.us * (1 - ours / theirs), remedy)
