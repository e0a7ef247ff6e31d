"""Specialize map.cu and plan its launch. The choices are pure functions of sizes and addresses."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from slowcase_kernels.common.compiler import defines
from slowcase_kernels.common.plans import Addresses, Launch, Part
from slowcase_kernels.common.runtime import STICKY_FROM, Kernel, shared_kernel

WORD = 16  # bytes in the widest load
LINE = 128
HOPPER_SHARED = 228 << 10  # bytes on an SM


class Element(NamedTuple):
    c_type: str
    size: int


class Array(NamedTuple):
    slot: int
    strides: Sequence[int]  # in elements
    offset: int  # of its first byte from a whole word, or for an output, from a whole line
    shift: int = 0  # of that byte from the slot's address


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

    def defines(self) -> str:
        """Those that the strided kernels take too."""
        scalars = " ".join(f"X(s{i}, {c_type})" for i, c_type in enumerate(self.scalars))
        values = {"NAME": self.name, "Out": self.out.c_type, "EXPRESSION": f"(Out)({self.code})"}
        return self.header + defines(**values, **{"SCALARS(X)": scalars})

    def kernel(
        self, aligned: tuple[bool, ...] | None = None, ragged: bool = False, sticky: bool = False
    ) -> Kernel:
        inputs = enumerate(zip(self.inputs, aligned or (True,) * len(self.inputs), strict=True))
        uniforms = enumerate(self.uniforms, len(self.inputs))
        values = {
            "INPUTS(X)": " ".join(f"X(x{i}, {e.c_type}, {int(a)})" for i, (e, a) in inputs),
            "UNIFORMS(X)": " ".join(f"X(x{i}, {e.c_type})" for i, e in uniforms),
            "ITEMS": self.shape.items,
            "UNROLL": self.shape.unroll,
            "STEPS": self.shape.steps,
            "RAGGED": ragged,
            "STICKY": sticky,
        }
        limit = sticky and self.shape.sticky_blocks
        shared_bytes = room_for(limit, HOPPER_SHARED) if limit else self.shape.shared_bytes
        prelude = self.defines() + defines(**values)
        return shared_kernel("common/maps/map.cu", self.name, self.shape.threads, prelude, shared_bytes)

    def planned(
        self, count: int, arrays: Sequence[Array], scalars: Sequence[Part], stretch: int | None
    ) -> Launch:
        """`arrays` are the output, the inputs and the uniforms."""
        items, unroll, steps, threads, _, may_stick, _ = self.shape
        sizes, (out, *inputs) = [element.size for element in self.inputs], [array.offset for array in arrays]
        head, packs, aligned = split(count, items, out, self.out.size, inputs, sizes)
        tile, tail, loaded = threads * unroll * steps, count - head - packs * items, items * sum(sizes)
        blocks, stretch = -(-packs // tile) or 1, stretch if may_stick else None
        release_from = blocks - (stretch or 0) // (tile * loaded)
        sticky = bool(stretch and all(aligned) and packs * loaded >= STICKY_FROM * stretch)
        steps_of = [self.out.size, *sizes, *[0] * len(self.uniforms)]
        first, *rest = (
            Addresses([a.slot], a.shift + head * s) for a, s in zip(arrays, steps_of, strict=True)
        )
        parts = [first, struct.pack("4q", head, packs, tail, release_from), *rest, *scalars]
        return Launch(self.kernel(aligned, bool(head or tail or packs % tile), sticky), blocks, parts)
