"""Specialize and launch map.cu. The choices are pure functions of sizes and addresses."""

import ctypes
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

from slowcase_kernels.common.compiler import defines
from slowcase_kernels.common.runtime import STICKY_FROM, Kernel, sticky_stretch

WORD = 16  # bytes in the widest load
LINE = 128
HOPPER_SHARED = 228 << 10  # bytes on an SM


class Element(NamedTuple):
    c_type: str
    size: int


class Shape(NamedTuple):
    """How the work is dealt to threads; map.cu explains the fields."""

    items: int
    unroll: int = 1
    steps: int = 1
    threads: int = 256
    shared_bytes: int = 0  # never used by the kernel: reserving it limits the blocks on an SM
    sticky: bool = False  # whether long streams may ask L2 to evict their inputs last
    sticky_blocks: int = 0  # the most on an SM when they do, or 0 for no limit


class Split(NamedTuple):
    head: int
    packs: int
    aligned: tuple[bool, ...]  # for each input


def room_for(blocks: int, shared_per_sm: int) -> int:
    """The shared memory that each block must reserve for just `blocks` of them to fit on an SM."""
    return shared_per_sm // (blocks + 1) // 1024 * 1024


# begin: best shape
def best_shape(out: Element, inputs: Sequence[Element]) -> Shape:
    """16-byte accesses on the widest type, and at least 16 bytes of loads in flight in each thread."""
    items = WORD // max(element.size for element in (out, *inputs))
    loaded = items * sum(element.size for element in inputs)
    if loaded >= 2 * WORD:  # with that much in flight, a long stream is faster on a quarter fewer threads
        return Shape(items, threads=512, sticky=True, sticky_blocks=3)
    return Shape(items, unroll=-(-WORD // loaded), sticky=True)


# end: best shape


def split(count: int, items: int, out: int, size: int, inputs: Sequence[int], sizes: Sequence[int]) -> Split:
    """Cut `count` elements into a head, packs and a tail, given each array's address and element size.

    Packs start where the output reaches a whole line. A misaligned input is read through the aligned
    words round each pack, so the head and tail grow to keep those inside the tensor.
    """
    head = -out % LINE // size
    aligned = tuple(
        [(start + head * width) % (items * width) == 0 for start, width in zip(inputs, sizes, strict=False)]
    )
    if all(aligned):
        return Split(min(head, count), max(count - head, 0) // items, aligned)
    head += LINE // size if head < items else 0
    return Split(min(head, count), max((count - head) // items - 1, 0), aligned)


def _packable(value: float, c_type: str) -> float:
    if c_type == "float":
        return ctypes.c_float(value).value  # overflows to infinity, where struct would raise
    return value if c_type == "double" else int(value) % (1 << int(c_type[1:]))


@dataclass(eq=False)
class Map:
    """One expression over elements of fixed types."""

    name: str
    code: str
    out: Element
    inputs: Sequence[Element]
    shape: Shape
    uniforms: Sequence[Element] = ()  # tensors of no dimensions, numbered after the inputs
    scalars: Sequence[str] = ()
    header: str = ""  # CUDA text that defines the element types, if they are not torch's
    _kernels: dict[tuple[tuple[bool, ...], bool, bool], Kernel] = field(default_factory=dict)

    def __post_init__(self) -> None:
        formats = {"u32": "I4x", "u64": "Q", "float": "f4x", "double": "d"}
        pointers = "Q" * (len(self.inputs) + len(self.uniforms))
        self._pack = struct.Struct("=Qqqqq" + pointers + "".join(formats[t] for t in self.scalars)).pack
        self._sizes = [element.size for element in self.inputs]
        self._loaded = self.shape.items * sum(self._sizes)  # bytes for one pack

    def kernel(
        self, aligned: tuple[bool, ...] | None = None, ragged: bool = False, sticky: bool = False
    ) -> Kernel:
        aligned = aligned or (True,) * len(self.inputs)
        if (aligned, ragged, sticky) not in self._kernels:
            inputs = zip(self.inputs, aligned, strict=True)
            values = {
                "NAME": self.name,
                "Out": self.out.c_type,
                "EXPRESSION": f"(Out)({self.code})",
                "INPUTS(X)": " ".join(f"X(x{i}, {e.c_type}, {int(a)})" for i, (e, a) in enumerate(inputs)),
                "UNIFORMS(X)": " ".join(
                    f"X(x{i}, {e.c_type})" for i, e in enumerate(self.uniforms, len(aligned))
                ),
                "SCALARS(X)": " ".join(f"X(s{i}, {c_type})" for i, c_type in enumerate(self.scalars)),
                "ITEMS": self.shape.items,
                "UNROLL": self.shape.unroll,
                "STEPS": self.shape.steps,
                "RAGGED": ragged,
                "STICKY": sticky,
            }
            prelude = self.header + defines(**values)
            limit = sticky and self.shape.sticky_blocks
            shared_bytes = room_for(limit, HOPPER_SHARED) if limit else self.shape.shared_bytes
            self._kernels[aligned, ragged, sticky] = Kernel(
                "elementwise/map.cu", self.name, self.shape.threads, prelude, shared_bytes
            )
        return self._kernels[aligned, ragged, sticky]

    def launch(
        self, device: int, count: int, out: int, pointers: Sequence[int], scalars: Sequence[float]
    ) -> None:
        """`pointers` are the inputs' addresses, then the uniforms'."""
        items, unroll, steps, threads, _, may_stick, _ = self.shape
        head, packs, aligned = split(count, items, out, self.out.size, pointers, self._sizes)
        if head:
            out += head * self.out.size
            pointers = [p + head * size for p, size in zip_longest(pointers, self._sizes, fillvalue=0)]
        tile, tail = threads * unroll * steps, count - head - packs * items
        blocks, stretch = -(-packs // tile) or 1, sticky_stretch(device) if may_stick else None
        release_from = blocks - (stretch or 0) // (tile * self._loaded)
        sticky = bool(stretch and all(aligned) and packs * self._loaded >= STICKY_FROM * stretch)
        values = map(_packable, scalars, self.scalars)
        kernel = self.kernel(aligned, bool(head or tail or packs % tile), sticky)
        kernel.launch(device, blocks, self._pack(out, head, packs, tail, release_from, *pointers, *values))
