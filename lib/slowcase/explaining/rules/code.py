"""Rules about what a kernel's machine code holds. Nothing tells how long that takes, so each may take all."""

import re
from collections.abc import Iterator

from slowcase.errors import counted
from slowcase.explaining import kinds
from slowcase.explaining.finding import Finding
from slowcase.explaining.pairs import Pair
from slowcase.explaining.rules.forms import of_each_kernel
from slowcase.explaining.rules.measured import PAD_THE_ROWS
from slowcase.model.kernels import Code, Costly, Kernel
from slowcase.tracing.summary import NAMED_MATRIX, NAMED_PLAIN, USES_INDICES

MANY_DUPLICATES = 32
SERIAL_US, ATOMIC_US = 1.0, 0.01  # for each duplicate: two trips to memory, or a turn in the cache
MANY_SINGLE_LOADS, MORE_SINGLE_LOADS = 16, 4  # in the code; and times as many as the rival has
ALIKE = 1.25  # the ratio of two sizes
LEAST_SHARES = {"fp64": 0.01, "division": 0.2, "rearranging": 0.15}  # of the instructions
NAMED_FP64 = r"float64|\bdouble\b|dgemm|_f64|d884"
SMALL_STACK_BYTES = 32  # which a call of a library function may need
WIDEST_LOAD, NARROW_LOAD = 16, 4  # bytes
# Shares of the peak bandwidth: that which shows a rival to be streaming, and those at which width can matter.
STREAMING, LEAST_BOUND_BY_WIDTH, MOST_BOUND_BY_WIDTH = 0.6, 0.15, 0.75
NO_CODE = Code(0, {}, {}, {}, {}, 0, {}, 0, 0, 0)
COSTLY_LABELS = {
    "fp64": "fp64 in the code",
    "division": "divisions in the code",
    "rearranging": "moves in the loop",
}


def _has_code(kernel: Kernel | None) -> bool:
    return bool(kernel and kernel.code)


def _code(kernel: Kernel | None) -> Code:
    return kernel.code if kernel and kernel.code else NO_CODE


def _costly(kernel: Kernel | None, kind: str) -> Costly:
    return _code(kernel).costly.get(kind, Costly(0, 0))


def _stands_out(pair: Pair, kind: str) -> bool:
    """Say whether a costly kind of instruction is common in the kernel, and twice as in its rival."""
    return _costly(pair.kernel, kind).share >= max(LEAST_SHARES[kind], 2 * _costly(pair.rival, kind).share)


def _against(pair: Pair, figure: int) -> str:
    """Return the end of a sentence, with the rival's figure if its code is known."""
    return f"; {pair.rival_name}'s has {figure or 'none'}." if _has_code(pair.rival) else "."


def _listed(counts: dict[str, int], unit: str = "") -> str:
    parts = (f"{count} x {kind}{unit if kind.isdigit() else ''}" for kind, count in counts.items())
    return ", ".join(parts) or "none"


def rows(kernel: Kernel) -> dict[str, str]:
    """Return the table's rows about the kernel's code."""
    if not (code := kernel.code):
        return {}
    table = {
        "loads": _listed(code.loads, " B"),
        "stores": _listed(code.stores, " B"),
        "matrix instructions": _listed(code.matrix),
        "local memory (B)": f"{code.local_bytes:,}",
        "atomics": f"{sum(code.atomics.values())} native, {code.swap_loops} loops",
    }
    for kind, label in COSTLY_LABELS.items():
        if kind in code.costly:
            table[label] = f"{code.costly[kind].instructions:,}"
    return table


def _has_atomics(kernel: Kernel | None) -> bool:
    return bool(_code(kernel).atomics or _code(kernel).swap_loops)


def _us_a_duplicate(kernel: Kernel | None) -> float:
    return ATOMIC_US if _has_atomics(kernel) else SERIAL_US


@of_each_kernel
def duplicates(pair: Pair) -> Iterator[Finding]:
    """Find an operator that adds many values into one place."""
    ours = pair.step.operands.duplicates
    theirs = pair.rival_step.operands.duplicates if pair.rival_step else None
    if not (ours and ours.most >= MANY_DUPLICATES and pair.kernel.code):
        return
    if not any(USES_INDICES.search(operation.name) for operation in pair.operations):
        return
    lost = ours.most * _us_a_duplicate(pair.kernel) - (
        theirs.most * _us_a_duplicate(pair.rival) if theirs else 0
    )
    text = f"runs {ours.operator}, where {ours.most:,} of {ours.indices:,} indices are the same"
    if _has_atomics(pair.kernel):
        remedy = "Sum the duplicates first, by a reduction over sorted segments or by a matmul."
        yield Finding(kinds.CONTENDED_ATOMICS, f"{text}, so that its atomics are contended.", lost, remedy)
    else:
        remedy = "Add with atomics, as index_add_ does, or sum the duplicates first."
        text += ", and adds those duplicates one by one."
        yield Finding(kinds.SERIALIZED_DUPLICATES, text, lost, remedy)


def _single_loads(kernel: Kernel | None) -> int:
    return sum(count for width, count in _code(kernel).loads.items() if width in ("1", "2", "4"))


@of_each_kernel
def rearranged_operands(pair: Pair) -> Iterator[Finding]:
    """Find a matmul whose main loop spends its time on getting the operands into shape."""
    if not _stands_out(pair, "rearranging"):
        return
    where = pair.kernel.lines.get("rearranging", "")
    single, their_single = _single_loads(pair.kernel), _single_loads(pair.rival)
    if single >= max(MANY_SINGLE_LOADS, MORE_SINGLE_LOADS * their_single):
        text = f"feeds the tensor cores by {single} loads of single elements, as if its rows were not aligned"
        remedy = (
            "Pad the rows to a multiple of 16 elements, or tell the compiler what their stride divides by."
        )
        yield Finding(kinds.LOST_ALIGNMENT, text + _against(pair, their_single), pair.us, remedy, where=where)
    else:
        moves, their_moves = (
            _costly(kernel, "rearranging").instructions for kernel in (pair.kernel, pair.rival)
        )
        text = (
            f"rearranges an operand for the tensor cores, with {moves:,} permutes, shuffles and moves "
            "through shared memory in its main loop"
        )
        remedy = (
            "Store the operands as the tensor cores read them: for 8-bit types and TF32, with K contiguous."
        )
        yield Finding(
            kinds.REARRANGED_OPERANDS, text + _against(pair, their_moves), pair.us, remedy, where=where
        )


@of_each_kernel
def swap_loop(pair: Pair) -> Iterator[Finding]:
    """Find an atomic that the GPU has no instruction for."""
    ours, theirs = _code(pair.kernel).swap_loops, _code(pair.rival).swap_loops
    if ours > theirs:
        text = f"has {counted(ours, 'compare-and-swap loop')}, in which threads that share an address retry"
        remedy = "Use an atomic that the GPU has for this type, or add up before the atomic."
        yield Finding(kinds.COMPARE_AND_SWAP, text + _against(pair, theirs), pair.us, remedy)


@of_each_kernel
def spills(pair: Pair) -> Iterator[Finding]:
    """Find a kernel that uses far more local memory than its rival."""
    ours, theirs = _code(pair.kernel).local_bytes, _code(pair.rival).local_bytes
    if ours > 2 * theirs + SMALL_STACK_BYTES:
        text = f"keeps {ours:,} bytes a thread in local memory, from spilled registers or an indexed array"
        remedy = "Index arrays by constants, and allow more registers or take smaller tiles."
        where = pair.kernel.lines.get("local", "")
        yield Finding(kinds.SPILLS, text + _against(pair, theirs), pair.us, remedy, where=where)


def _uses_tensor_cores(kernel: Kernel) -> bool | None:
    """Say whether it does, by its code or else by its name. Returns None if neither tells."""
    if kernel.code:
        return bool(kernel.code.matrix)
    if re.search(NAMED_PLAIN, kernel.name):
        return False
    return True if re.search(NAMED_MATRIX, kernel.name) else None


@of_each_kernel
def no_tensor_cores(pair: Pair) -> Iterator[Finding]:
    """Find a kernel that multiplies without the tensor cores, where its rival uses them."""
    if pair.rival and _uses_tensor_cores(pair.kernel) is False and _uses_tensor_cores(pair.rival):
        ours, theirs = ("its code" if kernel.code else "its name" for kernel in (pair.kernel, pair.rival))
        text = f"leaves the tensor cores unused, by {ours}; {pair.rival_name}'s uses them, by {theirs}."
        remedy = "Multiply in a type that they take, such as bf16 or TF32, with matrix instructions."
        yield Finding(kinds.TENSOR_CORES_UNUSED, text, pair.us, remedy)


def _names_fp64(kernel: Kernel | None) -> bool:
    return bool(kernel and re.search(NAMED_FP64, kernel.name))


@of_each_kernel
def fp64(pair: Pair) -> Iterator[Finding]:
    """Find fp64 in a kernel whose instructions could not be counted."""
    if pair.wants_fp64 or pair.kernel.counts is not None:
        return
    remedy = "If that is by accident, find the double: a constant such as 0.1, a function, or a NumPy value."
    ours, theirs = (_costly(kernel, "fp64").instructions for kernel in (pair.kernel, pair.rival))
    if _stands_out(pair, "fp64"):
        text = f"has {counted(ours, 'fp64 instruction')} in its code{_against(pair, theirs)}"
        yield Finding(kinds.FP64, text, pair.us, remedy, where=pair.kernel.lines.get("fp64", ""))
    elif _names_fp64(pair.kernel) and not (_names_fp64(pair.rival) or theirs):
        yield Finding(kinds.FP64, "works on fp64, by its name.", pair.us, remedy)


@of_each_kernel
def integer_division(pair: Pair) -> Iterator[Finding]:
    """Find integer divisions in a kernel whose instructions could not be counted."""
    if pair.kernel.counts is None and _stands_out(pair, "division"):
        ours, theirs = (_costly(kernel, "division").instructions for kernel in (pair.kernel, pair.rival))
        text = f"has {counted(ours, 'integer division')} by a variable in its code{_against(pair, theirs)}"
        remedy = "Make the divisor a constant, or the data contiguous; index in 32 bits."
        yield Finding(
            kinds.INTEGER_DIVISION, text, pair.us, remedy, where=pair.kernel.lines.get("division", "")
        )


def _writes_only_by_atomics(kernel: Kernel | None) -> bool:
    code = _code(kernel)
    has_shared_atomics = any(opcode.startswith("ATOMS") for opcode in code.atomics)
    return bool(code.atomics) and not code.stores and not has_shared_atomics


@of_each_kernel
def only_atomics(pair: Pair) -> Iterator[Finding]:
    """Find a kernel that, unlike its rival, writes only by atomics, where nothing could be counted."""
    is_unmeasured = pair.kernel.counts is None and not pair.step.operands.duplicates
    if not (is_unmeasured and _has_code(pair.rival)):
        return
    if _writes_only_by_atomics(pair.kernel) and not _writes_only_by_atomics(pair.rival):
        text = "writes its results by global atomics alone, which take turns where they share an address."
        remedy = "Add up within the block first, and then add once."
        yield Finding(kinds.CONTENDED_ATOMICS, text, pair.us, remedy)


@of_each_kernel
def unpadded_rows(pair: Pair) -> Iterator[Finding]:
    """Infer bank conflicts where the same code is faster with a little more shared memory."""
    kernel, rival = pair.kernel, pair.rival
    if kernel.counts is not None or not (kernel.code and kernel.code.shared_loads and rival and rival.code):
        return
    shorter, longer = sorted((kernel.code.instructions, rival.code.instructions))
    is_alike = (
        kernel.code.loads == rival.code.loads and kernel.blocks == rival.blocks and longer <= ALIKE * shorter
    )
    if is_alike and kernel.shared_bytes < rival.shared_bytes <= ALIKE * kernel.shared_bytes:
        text = (
            "seems to have bank conflicts: its accesses were not counted, but it has "
            f"{kernel.shared_bytes:,} B of shared memory where {pair.rival_name}'s, with the same loads and "
            f"blocks, has {rival.shared_bytes:,}."
        )
        yield Finding(kinds.BANK_CONFLICTS, text, pair.us, PAD_THE_ROWS)


def _widest_load(kernel: Kernel | None) -> int:
    return max((WIDEST_LOAD if width == "bulk" else int(width) for width in _code(kernel).loads), default=0)


def _is_streaming(pair: Pair) -> bool:
    """Say whether the bandwidth is near enough to its peak to show that the loads' width could matter."""
    if pair.rival_step:
        return (pair.rival_step.share_of_peak() or 0) > STREAMING
    return LEAST_BOUND_BY_WIDTH < (pair.step.share_of_peak() or 0) < MOST_BOUND_BY_WIDTH


@of_each_kernel
def narrow_loads(pair: Pair) -> Iterator[Finding]:
    """Find a kernel whose loads are too narrow to keep the bus busy."""
    ours, theirs = _widest_load(pair.kernel), _widest_load(pair.rival)
    is_narrower = theirs > ours if theirs else ours <= NARROW_LOAD and _is_streaming(pair)
    if 0 < ours < WIDEST_LOAD and is_narrower:
        text = f"loads at most {counted(ours, 'byte')} at a time, so little is in flight"
        text += f"; {pair.rival_name}'s loads {theirs}." if theirs else "."
        remedy = "Load 16 bytes at a time, and issue several loads before the first is used."
        yield Finding(kinds.NARROW_LOADS, text, pair.us, remedy)
