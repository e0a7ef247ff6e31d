"""Rules about the host: what keeps it from feeding the GPU."""

from collections.abc import Iterator

from slowcase.errors import counted
from slowcase.explaining import kinds
from slowcase.explaining.finding import Finding, amount, duration
from slowcase.explaining.rules.forms import of_each_side
from slowcase.model import step as reasons
from slowcase.model.step import TRANSFER, Operation, Stall, Step

ONE_LAUNCH_US = 50  # to start the first kernel and learn of the last one's end, which nothing removes
TINY_US, TINY_BYTES, TINY_FLOPS = 10, 1 << 15, 1 << 17  # on a CPU, such an operator is all overhead
MANY_LAUNCHES = 20  # with fewer, a short idle time is before the first, and a loop of steps hides it
MOSTLY_IDLE = 0.25  # of the step, from which even a few launches bound it
SLOWEST_TINY_US = 100  # a longer call is no overhead, however little data it has
MOST_NAMED = 3
PINNED_GAIN = 2  # where the link's rate is not known


def _stalls(step: Step, reason: str) -> list[Stall]:
    return [stall for stall in step.stalls if stall.reason == reason]


def _calls(stalls: list[Stall]) -> str:
    names = ", ".join(list(dict.fromkeys(stall.what for stall in stalls))[:MOST_NAMED])
    return f"{counted(sum(stall.count for stall in stalls), 'time')} a step ({names})"


def _idles(step: Step, microseconds: float) -> str:
    return f"{'the GPU idles' if step.on_gpu else 'no operator runs'} for {duration(microseconds)}"


def _is_tiny(operation: Operation) -> bool:
    if not operation.family or operation.us > SLOWEST_TINY_US * operation.calls:
        return operation.us < TINY_US * operation.calls
    return operation.bytes < TINY_BYTES * operation.calls and operation.flops < TINY_FLOPS * operation.calls


@of_each_side
def launch_bound(step: Step) -> Iterator[Finding]:
    """Find a step whose launches cost the host more than their work costs the GPU."""
    idle = step.idle_us(reasons.LAUNCH_BOUND)
    busiest = max(step.operations, key=lambda operation: operation.calls, default=None)
    where = busiest.where if busiest else ""
    if not step.on_gpu:
        tiny = tuple(operation for operation in step.operations if _is_tiny(operation))
        lost = idle + sum(operation.us for operation in tiny)
        text = f"Calling {counted(step.launches, 'operator')} costs {duration(lost)} beyond their work."
        remedy = "Give each operator more work, or fuse them with torch.compile."
        yield Finding(kinds.LAUNCH_BOUND, text, lost - ONE_LAUNCH_US, remedy, where=where, operations=tiny)
    elif step.launches >= MANY_LAUNCHES or (step.launches and idle > MOSTLY_IDLE * step.wall_us):
        text = (
            f"The step is bound by its launches: {_idles(step, idle)} while the host queues "
            f"{step.launches:,}, with {step.busy_us / step.launches:,.1f} µs of work each."
        )
        if step.host_is_traced:
            text += " The profiler slowed the host, so this is an upper bound."
        remedy = "Replay the step as a CUDA graph, fuse it with torch.compile, or use a larger batch."
        yield Finding(kinds.LAUNCH_BOUND, text, idle - ONE_LAUNCH_US, remedy, where=where)


@of_each_side
def synchronization(step: Step) -> Iterator[Finding]:
    """Find the idle time that follows the host's waits for the GPU."""
    if stalls := _stalls(step, reasons.SYNCHRONIZATION):
        lost = step.idle_us(reasons.SYNCHRONIZATION)
        text = f"The host waits for the GPU {_calls(stalls)}, and {_idles(step, lost)} as it catches up."
        remedy = "Keep the values on the GPU, and read them once, after the step."
        yield Finding(kinds.SYNCHRONIZATION, text, lost, remedy, where=stalls[0].where)


@of_each_side
def host_code(step: Step) -> Iterator[Finding]:
    """Find the idle time in which the program's own code runs, or its data loads."""
    if stalls := _stalls(step, reasons.HOST_CODE):
        lost = step.idle_us(reasons.HOST_CODE)
        text = f"While the program's own code or its data loading runs, {_idles(step, lost)}."
        remedy = "Move that work out of the step, or overlap it, as a DataLoader with workers does."
        if stalls[0].what == reasons.WORKERS:
            text = f"A DataLoader's workers cannot keep up, and {_idles(step, lost)}."
            remedy = "Give it more workers, up to the free cores, or make its items cheaper to load."
        yield Finding(kinds.HOST_CODE, text, lost, remedy, where=stalls[0].where)


@of_each_side
def compiling(step: Step) -> Iterator[Finding]:
    """Find the idle time in which code is compiled or loaded."""
    if stalls := _stalls(step, reasons.COMPILING):
        lost = step.idle_us(reasons.COMPILING)
        text = f"Code is compiled or loaded in a step that is past its warm-up, and {_idles(step, lost)}."
        remedy = "Compile once. Pad the sizes that change, or make them dynamic: see TORCH_LOGS=recompiles."
        if stalls[0].what in ("Triton", "CuPy"):
            text = (
                f"A kernel is compiled or loaded by {stalls[0].what} on every call, and {_idles(step, lost)}."
            )
            remedy = "Pass the values that change as arguments, and not as constants of the kernel."
        yield Finding(kinds.COMPILING, text, lost, remedy, where=stalls[0].where)


@of_each_side
def allocator_churn(step: Step) -> Iterator[Finding]:
    """Find the idle time in which the driver allocates or frees memory."""
    if stalls := _stalls(step, reasons.ALLOCATING):
        lost = step.idle_us(reasons.ALLOCATING)
        text = f"Memory is taken from the driver or given back {_calls(stalls)}, and {_idles(step, lost)}."
        remedy = "Drop empty_cache(), reuse buffers, or set PYTORCH_ALLOC_CONF=expandable_segments:True."
        yield Finding(kinds.ALLOCATOR_CHURN, text, lost, remedy, where=stalls[0].where)


@of_each_side
def pageable_copies(step: Step) -> Iterator[Finding]:
    """Find copies that the host must stage through a pinned buffer."""
    copies = tuple(
        operation
        for operation in step.operations
        if operation.family == TRANSFER and "Pageable" in "".join(operation.kernels)
    )
    if not copies:
        return
    time = sum(copy.us for copy in copies)
    size = sum(copy.bytes for copy in copies)
    pinned = sum(step.floor_us(copy) or copy.us / PINNED_GAIN for copy in copies)
    text = f"Copies of {amount(size)} to or from pageable memory take {duration(time)}, and block the host."
    remedy = "Pin the host's buffer (pin_memory=True), and copy with non_blocking=True."
    yield Finding(
        kinds.PAGEABLE_COPIES,
        text,
        time - pinned + step.idle_us(reasons.UPLOAD),
        remedy,
        where=copies[0].where,
        operations=copies,
    )
