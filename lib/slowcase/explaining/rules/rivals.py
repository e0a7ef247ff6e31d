"""Rules about a whole call beside its rival's: an unequal race, and work that the rival does without."""

import re
from collections.abc import Iterator

from slowcase.explaining.finding import amount, duration
from slowcase.explaining.gap import Cause, Gap, Side
from slowcase.model.kernels import Launches

SHORT_KERNEL_US = 6


def on_the_host(gap: Gap) -> Iterator[Cause]:
    slow, fast = gap.slow, gap.fast
    if slow.profile["placement"] and (
        not fast.profile["placement"] or fast.kernel_us + fast.copy_us < slow.kernel_us / 1.5
    ):
        other = "moves it only once or so" if fast.profile["placement"] else "has none there"
        text = f"In {slow.name} {slow.profile['placement']}" + (
            "." if gap.is_alone else f"; {fast.name} {other}."
        )
        yield Cause("operands on the host", text, gap.kernel_us, "Copy them to the GPU's own memory first.")


def unequal_precision(gap: Gap) -> Iterator[Cause]:
    slow, fast = gap.slow.profile, gap.fast.profile
    if slow["error"] is None or fast["error"] is None or not slow["epsilon"]:
        return
    if (rounding := fast.get("rounding")) is not None:
        if fast["error"] > max(rounding, 30 * slow["epsilon"]):
            text = (
                f"The race is unequal: the answers differ by {fast['error']:.1e}, which is beyond rounding."
            )
            yield Cause(
                "unequal precision", text, gap.kernel_us, "Pass reference= to see which is less precise."
            )
    elif fast["error"] > 30 * max(slow["error"], slow["epsilon"]):
        errors = f"its error is {fast['error']:.1e} of the answer, against {slow['error']:.1e}"
        text = f"The race is unequal: {gap.fast.name} is less precise, as {errors}."
        yield Cause("unequal precision", text, gap.kernel_us, "Race them at one precision.")


def served_by_the_cache(gap: Gap) -> Iterator[Cause]:
    if not gap.is_alone and (rate := gap.of_peak(gap.fast)) > 1 >= gap.of_peak(gap.slow):
        advice = "Race with a cold cache." if gap.cache == "warm" else "Or else the bytes are overcounted."
        text = f"{gap.fast.name} moves {amount(gap.bytes)} at {rate:.0%} of peak memory bandwidth"
        yield Cause("cache", f"{text}, which only the cache allows.", gap.kernel_us, advice)


def _copying_kernels(side: Side) -> list[Launches]:
    others = side.profile["kernels"] if len(side.profile["kernels"]) > 1 else []
    return [kernel for kernel in others if re.search(r"copy|transpose", kernel["name"], re.IGNORECASE)]


def copying_us(side: Side) -> float:
    return side.copy_us + sum(kernel["us"] for kernel in _copying_kernels(side))


def hidden_copy(gap: Gap) -> Iterator[Cause]:
    """Not the same copies, made more slowly."""

    def work(side: Side) -> tuple[float, int]:
        moved = sum(totals["bytes"] for totals in side.profile["copies"].values())
        return moved, sum(kernel["count"] for kernel in _copying_kernels(side))

    if any(ours > theirs for ours, theirs in zip(work(gap.slow), work(gap.fast), strict=True)):
        ways = [f"{amount(totals['bytes'])} {way}" for way, totals in gap.slow.profile["copies"].items()]
        ways += [f"the kernel {kernel['name'][:40]}" for kernel in _copying_kernels(gap.slow)[:3]]
        ours, theirs = copying_us(gap.slow), copying_us(gap.fast)
        text = f"{gap.slow.name} spends {duration(ours)} on copies ({', '.join(ways)})"
        text += "." if gap.is_alone else f", and {gap.fast.name} {duration(theirs)}."
        yield Cause("copy", text, ours - theirs, "Work on the data where it lies.")


def more_passes(gap: Gap) -> Iterator[Cause]:
    slow, fast = gap.slow, gap.fast
    if slow.launches > fast.launches > 0 and slow.kernel_us > SHORT_KERNEL_US * slow.launches:
        needed, left = 0.0, fast.launches  # the longest launches are taken to do the work that both do
        for kernel in sorted(slow.profile["kernels"], key=lambda kernel: -kernel["us"] / kernel["count"]):
            needed += kernel["us"] * min(1, left / kernel["count"])
            left = max(0, left - kernel["count"])
        text = f"{slow.name} makes {slow.launches:,} passes where {fast.name} makes {fast.launches:,}."
        yield Cause("more passes", text, slow.kernel_us - needed, "Fuse them, as torch.compile does.")
