"""The report's benchmarks: their operations, types and data."""

from typing import NamedTuple

import torch

from slowcase_kernels.common.maps.mapping import Element
from slowcase_kernels.elementwise.formula import C_TYPES

SCALAR = 3  # the s in the expressions
DOT_PIECE = 1 << 26  # elements that the reference widens to double at a time


class Benchmark(NamedTuple):
    """One of the report's operations."""

    expression: str
    names: str  # of the arrays that it reads
    arrays: int  # moved through memory
    in_place: bool = False


OPERATIONS = {
    "copy": Benchmark("b", "b", 2),
    "mul": Benchmark("s * b", "b", 2),
    "add": Benchmark("b + c", "bc", 3),
    "triad": Benchmark("b + s * c", "bc", 3),
    "nstream": Benchmark("a + b + s * c", "abc", 4, in_place=True),
    "dot": Benchmark("", "ab", 2),
}
TYPES = {
    "int8": torch.int8,
    "int16": torch.int16,
    "int32": torch.int32,
    "int64": torch.int64,
    "int128": torch.int64,  # torch has no such type: rows of a low and a high half
    "float": torch.float32,
    "double": torch.float64,
}
_TYPE_NAMES = {dtype: name for name, dtype in TYPES.items() if name != "int128"}


def element(type_name: str) -> Element:
    """Return the CUDA type and the size of one of TYPES."""
    if type_name == "int128":
        return Element("uint4", 16)
    return Element(C_TYPES[TYPES[type_name]][0], TYPES[type_name].itemsize)


def type_of(array: torch.Tensor) -> str:
    """Return the name in TYPES of an array that `random_array` made."""
    return "int128" if array.ndim == 2 else _TYPE_NAMES[array.dtype]


def random_array(type_name: str, size: int) -> torch.Tensor:
    """Return `size` random bytes on the GPU.

    Integers take every bit pattern, to exercise carries and overflow.
    """
    dtype = TYPES[type_name]
    if dtype.is_floating_point:
        return torch.rand(size // dtype.itemsize, dtype=dtype, device="cuda")
    words = torch.empty(size // 8, dtype=torch.int64, device="cuda").random_(-(2**63), None)
    return words.view(-1, 2) if type_name == "int128" else words.view(dtype)


def arguments(op: str, dtype: str, size: int) -> tuple[str | torch.Tensor, ...]:
    """Return what every contender is called with: the operation's name, then the arrays that it reads."""
    return op, *(random_array(dtype, size) for _ in OPERATIONS[op].names)


def output_for(op: str, arrays: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """Return the tensor that an operation writes: a new one, or its first array if it works in place."""
    if op == "dot":
        return arrays[0].new_empty(())
    return arrays[0] if OPERATIONS[op].in_place else torch.empty_like(arrays[0])


def _add_wide(total: torch.Tensor, term: torch.Tensor) -> None:
    """Add 128-bit integers to `total`, in place."""
    total += term
    # The low half carried if it is now below the term, both read as unsigned.
    low, added = total[:, 0], term[:, 0]
    total[:, 1] += (low < added) ^ (low < 0) ^ (added < 0)


def reference(op: str, *arrays: torch.Tensor) -> torch.Tensor:
    """Compute the right answer with torch alone."""
    if op == "dot":
        pieces = zip(*(array.split(DOT_PIECE) for array in arrays), strict=True)
        return torch.stack([torch.dot(a.double(), b.double()) for a, b in pieces]).sum()
    *plain, last = arrays
    factor = SCALAR if "s" in OPERATIONS[op].expression else 1
    if last.ndim == 1:
        total = last * factor
        for term in plain:
            total += term
        return total
    total = last.clone()
    for term in [last] * (factor - 1) + plain:
        _add_wide(total, term)
    return total
