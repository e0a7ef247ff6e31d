"""Measure how fast this device can move memory and multiply."""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch

from slowcase.gpu import contention, flags, tracer
from slowcase.model.step import Ceilings

# The bytes that a call reads, to measure the memory or the link from the host.
GPU_BYTES = 1 << 29
CPU_BYTES = 1 << 26
LINK_BYTES = 1 << 26
# The side of a matmul's square operands.
GPU_SIZE = 4096
CPU_SIZE = 768

BURST_SECONDS = 0.005  # short, so that the clock stays at its top
WARM_UP_BURSTS = 2
BURSTS = 4  # undisturbed ones, after the warm-up
MOST_BURSTS = 16  # on a busy machine
TYPES = {"tf32": "float32"}  # torch's type for a precision that has none of its own


@dataclass
class Rate:
    """Bytes or FLOPs a second, and whether every try at measuring that was disturbed by other programs."""

    value: float
    was_disturbed: bool


_rates: dict[tuple[torch.device, str], Rate] = {}


def _rate(amount: float, call: Callable[[], object]) -> Rate:
    """Measure a call that does this amount of work, by the fastest of a few undisturbed bursts."""
    best = math.inf
    count = 1
    undisturbed = 0
    for burst in range(MOST_BURSTS):
        tracer.synchronize()
        with contention.counting_pauses() as pauses:
            start = time.perf_counter()
            for _ in range(count):
                call()
            tracer.synchronize()
            best = min(best, (time.perf_counter() - start) / count)
        count = math.ceil(BURST_SECONDS / best)
        if burst >= WARM_UP_BURSTS and not pauses.is_busy:
            undisturbed += 1
        if undisturbed == BURSTS:
            break
    return Rate(amount / best, was_disturbed=not undisturbed)


def _memory_rate(device: torch.device) -> Rate:
    """Measure a pass that reads one large tensor and writes another."""
    size = min(GPU_BYTES, torch.cuda.mem_get_info(device)[0] // 4) if device.type == "cuda" else CPU_BYTES
    source, target = torch.ones(2, size // 256 * 64, dtype=torch.float32, device=device)
    return _rate(2 * source.nbytes, lambda: torch.neg(source, out=target))


def _link_rate(device: torch.device) -> Rate:
    """Measure a copy from pinned memory to the GPU."""
    source = torch.zeros(LINK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
    target = source.to(device)
    return _rate(LINK_BYTES, lambda: target.copy_(source, non_blocking=True))


def _matmul_rate(device: torch.device, precision: str) -> Rate:
    """Measure a square matmul of random numbers."""
    size = GPU_SIZE if device.type == "cuda" else CPU_SIZE
    values = torch.randn(size, size, generator=torch.Generator(device), dtype=torch.float32, device=device)
    a = values.to(getattr(torch, TYPES.get(precision, precision)))
    result = torch.empty_like(a)
    with flags.kept():
        torch.backends.cuda.matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
        return _rate(2 * size**3, lambda: torch.mm(a, a.T, out=result))


def _kept_rate(device: torch.device, what: str) -> Rate:
    """Return the rate of "memory", the "link" or a precision. A disturbed one is measured again each time."""
    known = _rates.get((device, what))
    if known and not known.was_disturbed:
        return known
    if what == "memory":
        rate = _memory_rate(device)
    elif what == "link":
        rate = _link_rate(device)
    else:
        rate = _matmul_rate(device, what)
    _rates[device, what] = Rate(max(rate.value, known.value if known else 0), rate.was_disturbed)
    return _rates[device, what]


def measure(on_gpu: bool, precisions: Collection[str], with_link: bool) -> Ceilings:
    """Return the ceilings of the current GPU, or of the CPU, for matmuls in these precisions."""
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    wanted = set(precisions)
    if on_gpu and "float32" in precisions:
        wanted.add("tf32")
    known = [name for name in ("float16", "bfloat16", "tf32", "float32", "float64") if name in wanted]
    to_measure = [*known, "memory"]
    if with_link:
        to_measure.append("link")
    with torch.autocast(device.type, enabled=False):
        rates = {what: _kept_rate(device, what) for what in to_measure}
    is_doubtful = any(rate.was_disturbed for rate in rates.values())
    return Ceilings(
        "measured on a busy machine, and so too low" if is_doubtful else "measured",
        rates["memory"].value / 1e9,
        {precision: rates[precision].value / 1e12 for precision in known},
        rates["link"].value / 1e9 if with_link else None,
    )
