"""Rules about what a kernel's machine code holds. Nothing tells how long that takes, so each may take all."""

import re
from collections.abc import Iterator
from typing import Any

from slowcase.errors import counted
from slowcase.explaining.finding import Finding
from slowcase.explaining.gap import Pair
from slowcase.explaining.rules.measured import PAD_THE_ROWS
from slowcase.explaining.rules.operators import names_tensor_cores
from slowcase.model.kernels import Launches

MANY_DUPLICATES, MANY_SINGLE_LOADS = 32, 16
ALIKE = 1.25  # the ratio of two sizes
SERIAL_US, ATOMIC_US = 1.0, 0.01  # for each duplicate: two trips to memory, or a turn in the cache
LEAST_SHARES = {"fp64": 0.01, "division": 0.2, "rearranging": 0.15}  # of the instructions
NAMED_FP64 = r"float64|\bdouble\b|dgemm|_f64|d884"


def of(kernel: Launches | None) -> dict[str, Any]:
    return (kernel and kernel["code"]) or {}


def _count(kernel: Launches | None, kind: str) -> int:
    return int(of(kernel).get("mix", {}).get(kind, [0])[0])


def _share(kernel: Launches | None, kind: str) -> float:
    return float(of(kernel).get("mix", {}).get(kind, [0, 0])[1])


def _stands_out(pair: Pair, kind: str) -> bool:
    return _share(pair.kernel, kind) >= max(LEAST_SHARES[kind], 2 * _share(pair.rival, kind))


def _against(pair: Pair, figure: object) -> str:
    return f"; {pair.rival_name}'s has {figure or 'none'}." if of(pair.rival) else "."


def _line(pair: Pair, kind: str) -> str:
    return pair.kernel.get("lines", {}).get(kind, "")


def rows(kernel: Launches) -> dict[str, str]:
    def counts(by_kind: dict[str, int], unit: str = "") -> str:
        named = {kind + unit if kind.isdigit() else kind: count for kind, count in by_kind.items()}
        return ", ".join(f"{count} x {kind}" for kind, count in named.items()) or "none"

    if not (code := of(kernel)):
        return {}
    labels = {
        "fp64": "fp64 in the code",
        "division": "divisions in the code",
        "rearranging": "moves in the loop",
    }
    return {
        "loads": counts(code["loads"], " B"),
        "stores": counts(code["stores"], " B"),
        "matrix instructions": counts(code["matrix"]),
        "local memory (B)": f"{code['local_bytes']:,}",
        "atomics": f"{sum(code['atomics'].values())} native, {code['loops']} loops",
    } | {label: f"{_count(kernel, kind):,}" for kind, label in labels.items() if _count(kernel, kind)}


def _has_atomics(kernel: Launches | None) -> bool:
    return bool(of(kernel).get("atomics") or of(kernel).get("loops"))


def duplicates(pair: Pair) -> Iterator[Finding]:
    ours, theirs = pair.duplicates
    if not (ours and ours["most"] >= MANY_DUPLICATES and of(pair.kernel)):
        return
    each, their_each = (
        ATOMIC_US if _has_atomics(kernel) else SERIAL_US for kernel in (pair.kernel, pair.rival)
    )
    lost = ours["most"] * each - (theirs["most"] * their_each if theirs else 0)
    text = f"runs {ours['operator']}, where {ours['most']:,} of {ours['indices']:,} indices are the same"
    if each == SERIAL_US:
        remedy = "Add with atomics, as index_add_ does, or sum the duplicates first."
        yield Finding(
            "serialized duplicates", f"{text}, and adds those duplicates one by one.", lost, "", remedy
        )
    else:
        remedy = "Sum the duplicates first, by a reduction over sorted segments or by a product."
        yield Finding("contended atomics", f"{text}, so that its atomics are contended.", lost, "", remedy)


def _single_loads(kernel: Launches | None) -> int:
    return sum(count for width, count in of(kernel).get("loads", {}).items() if width in ("1", "2", "4"))


def rearranged_operands(pair: Pair) -> Iterator[Finding]:
    if not _stands_out(pair, "rearranging"):
        return
    if (single := _single_loads(pair.kernel)) >= max(MANY_SINGLE_LOADS, 4 * _single_loads(pair.rival)):
        text = f"feeds the tensor cores by {single} loads of single elements, as if its rows were not aligned"
        remedy = (
            "Pad the rows to a multiple of 16 elements, or tell the compiler what their stride divides by."
        )
        text += _against(pair, _single_loads(pair.rival))
        yield Finding("lost alignment", text, pair.us, _line(pair, "rearranging"), remedy)
    else:
        moves = f"{_count(pair.kernel, 'rearranging'):,} permutes, shuffles and moves through shared memory"
        text = f"rearranges an operand for the tensor cores, with {moves} in its main loop"
        remedy = (
            "Store the operands as the tensor cores read them: for 8-bit types and TF32, with K contiguous."
        )
        text += _against(pair, _count(pair.rival, "rearranging"))
        yield Finding("rearranged operands", text, pair.us, _line(pair, "rearranging"), remedy)


def swap_loop(pair: Pair) -> Iterator[Finding]:
    if (loops := of(pair.kernel).get("loops", 0)) > (theirs := of(pair.rival).get("loops", 0)):
        text = f"has {counted(loops, 'compare-and-swap loop')}, in which threads that share an address retry"
        remedy = "Use an atomic that the GPU has for this type, or add up before the atomic."
        yield Finding("compare-and-swap", text + _against(pair, theirs), pair.us, "", remedy)


def spills(pair: Pair) -> Iterator[Finding]:
    theirs = of(pair.rival).get("local_bytes", 0)
    if (local := of(pair.kernel).get("local_bytes", 0)) > 2 * theirs + 32:
        text = f"keeps {local:,} bytes a thread in local memory, from spilled registers or an indexed array"
        remedy = "Index arrays by constants, and allow more registers or take smaller tiles."
        yield Finding("spills", text + _against(pair, theirs), pair.us, _line(pair, "local"), remedy)


def _uses_matrix_units(kernel: Launches | None) -> bool | None:
    return bool(of(kernel)["matrix"]) if of(kernel) else kernel and names_tensor_cores(kernel["name"])


def no_tensor_cores(pair: Pair) -> Iterator[Finding]:
    if _uses_matrix_units(pair.kernel) is False and _uses_matrix_units(pair.rival):
        ours, theirs = ("its code" if of(kernel) else "its name" for kernel in (pair.kernel, pair.rival))
        text = f"leaves the tensor cores unused, by {ours}; {pair.rival_name}'s uses them, by {theirs}."
        remedy = "Multiply in a type that they take, such as bf16 or TF32, with matrix instructions."
        yield Finding("tensor cores unused", text, pair.us, "", remedy)


def _names_fp64(kernel: Launches | None) -> bool:
    return bool(kernel and re.search(NAMED_FP64, kernel["name"]))


def fp64(pair: Pair) -> Iterator[Finding]:
    remedy = "If that is by accident, find the double: a constant such as 0.1, a function, or a NumPy value."
    if pair.wants_fp64 or "counts" in pair.kernel:
        return
    if _stands_out(pair, "fp64"):
        text = f"has {counted(_count(pair.kernel, 'fp64'), 'fp64 instruction')} in its code"
        yield Finding(
            "fp64", text + _against(pair, _count(pair.rival, "fp64")), pair.us, _line(pair, "fp64"), remedy
        )
    elif _names_fp64(pair.kernel) and not (_names_fp64(pair.rival) or _count(pair.rival, "fp64")):
        yield Finding("fp64", "works on fp64, by its name.", pair.us, "", remedy)


def integer_division(pair: Pair) -> Iterator[Finding]:
    if "counts" not in pair.kernel and _stands_out(pair, "division"):
        text = f"has {counted(_count(pair.kernel, 'division'), 'integer division')} by a variable in its code"
        remedy = "Make the divisor a constant, or the data contiguous; index in 32 bits."
        text += _against(pair, _count(pair.rival, "division"))
        yield Finding("integer division", text, pair.us, _line(pair, "division"), remedy)


def only_atomics(pair: Pair) -> Iterator[Finding]:
    def writes_by_atomics(kernel: Launches | None) -> bool:
        native = of(kernel).get("atomics", {})
        return (
            bool(native) and not of(kernel)["stores"] and not any(name.startswith("ATOMS") for name in native)
        )

    is_unmeasured = "counts" not in pair.kernel and not pair.duplicates[0] and of(pair.rival)
    if is_unmeasured and writes_by_atomics(pair.kernel) and not writes_by_atomics(pair.rival):
        text = "writes its results by global atomics alone, which take turns where they share an address."
        yield Finding(
            "contended atomics", text, pair.us, "", "Add up within the block first, and then add once."
        )


def unpadded_rows(pair: Pair) -> Iterator[Finding]:
    """The same code is faster with a little more shared memory."""
    ours, theirs = of(pair.kernel), of(pair.rival)
    if "counts" in pair.kernel or not (pair.rival and ours.get("shared_loads") and theirs):
        return
    size, padded = pair.kernel["shared_bytes"], pair.rival["shared_bytes"]
    is_alike = ours["loads"] == theirs["loads"] and pair.kernel["blocks"] == pair.rival["blocks"]
    lengths = sorted(code["instructions"] for code in (ours, theirs))
    if is_alike and lengths[1] <= ALIKE * lengths[0] and size < padded <= ALIKE * size:
        text = (
            f"seems to have bank conflicts: its accesses were not counted, but it has {size:,} B of shared "
            f"memory where {pair.rival_name}'s, with the same loads and blocks, has {padded:,}."
        )
        yield Finding("bank conflicts", text, pair.us, "", PAD_THE_ROWS)


def _widest_load(kernel: Launches | None) -> int:
    return max((16 if width == "bulk" else int(width) for width in of(kernel).get("loads", ())), default=0)


def narrow_loads(pair: Pair) -> Iterator[Finding]:
    ours, theirs, (rate, their_rate) = _widest_load(pair.kernel), _widest_load(pair.rival), pair.of_peak
    # Without the other's code, only nearness to the bus's peak shows that width could matter.
    is_streaming = their_rate > 0.6 or (pair.is_alone and 0.15 < rate < 0.75)
    if 0 < ours < 16 and (theirs > ours or (not theirs and ours <= 4 and is_streaming)):
        text = f"loads at most {counted(ours, 'byte')} at a time, so little is in flight"
        text += f"; {pair.rival_name}'s loads {theirs}." if theirs else "."
        remedy = "Load 16 bytes at a time, and issue several loads before the first is used."
        yield Finding("narrow loads", text, pair.us, "", remedy)
