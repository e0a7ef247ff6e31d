"""With no cause found: where the gap lies, how far that is from its ceiling, and what to measure next."""

from collections import Counter

from slowcase.explaining.finding import duration
from slowcase.explaining.gap import Gap, Side
from slowcase.model.measurements import Case
from slowcase.model.trace import bare_name

MOST_OPERATORS = 3
MORE_INSTRUCTIONS = 1.5


def floor_us(case: Case, side: Side) -> float:
    """By the race's bytes and FLOPs, or by the models of its operators. Zero if nothing tells."""
    moving = (case.bytes or side.profile["bytes"]) / case.peak_gbs / 1e3 if case.peak_gbs else 0
    multiplying = case.flops / case.peak_tflops / 1e6 if case.flops and case.peak_tflops else 0
    step = side.step
    products = sum(step.floor_us(operation) or 0 for operation in step.operations if operation.flops)
    return min(side.us, max(moving, multiplying, products))


def by_operator(side: Side) -> Counter[str]:
    found = Counter[str]()
    for operation in side.operations:
        found[operation.name] += operation.us  # type: ignore[assignment]
    return found


def holders(gap: Gap) -> list[str]:
    """The operators in which the slower side loses most."""
    return [name for name, _ in (by_operator(gap.slow) - by_operator(gap.fast)).most_common(MOST_OPERATORS)]


def on_a_cpu(gap: Gap) -> str:
    if "operations" not in gap.slow.profile:  # as in a recording of format 1
        return "On a CPU, only precision is compared."
    ours, theirs, names = by_operator(gap.slow), by_operator(gap.fast), holders(gap)
    if sum(ours[name] - theirs[name] for name in names) < gap.whole_us / 4:
        return f"Little of {gap.slow.name}'s extra time is in torch's operators: try a profiler for Python."
    rivals = ("" if gap.is_alone else f", against {duration(theirs[name])}" for name in names)
    listed = [f"{name} ({duration(ours[name])}{rival})" for name, rival in zip(names, rivals, strict=True)]
    return f"The operators that hold the {'time' if gap.is_alone else 'gap'} are {', '.join(listed)}."


def lead(case: Case, gap: Gap, has_counters: bool) -> str:
    if not gap.limits:
        return on_a_cpu(gap)
    pair = next(iter(gap.pairs), None)
    if not (pair and pair.us > gap.whole_us / 10 and gap.on_gpu):
        place = "is spread over many kernels" if gap.on_gpu and pair else "is not in the kernels"
        return f"The gap {place}. Profile {gap.slow.name} to see where its time goes."
    kernel = pair.kernel
    text = f"The kernel {bare_name(kernel['name'])} holds the gap, with {duration(kernel['us'])}"
    text += f" against {duration(pair.rival['us'])}." if pair.rival else "."
    if floor := floor_us(case, gap.slow):
        text += f" {gap.slow.name} runs at {floor / gap.slow.us:.1%} of its ceiling"
        text += (
            "."
            if case.flops or floor > gap.bytes / (case.peak_gbs or 1) / 1e3
            else ", if memory is what bounds it."
        )
    ours, theirs = (
        one.get("counts", {}).get("instructions", 0) if one else 0 for one in (kernel, pair.rival)
    )
    if theirs and ours > MORE_INSTRUCTIONS * theirs:
        text += f" It runs {ours:,.0f} PTX instructions against {theirs:,.0f}."
    if reason := kernel.get("unmeasured"):
        text += f" Its accesses were not measured, since {reason}."
    if has_counters:
        return f"{text} Next, find the lines with its top stall on the source page of ncu --set full."
    return f"{text} Next, read its stalls: pass counters=True, or run ncu --set full."
