"""Specialize map.cu and plan its launch. The choices are pure functions of sizes and addresses."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from slowcase_kernels.common.compiler import defines
from slowcase_kernels.common.plans import Addresses, Launch, Part
from slowcase_kernels.common.runtime import STICKY_FROM, Kernel, shared_kernel

WORD = 16  # bytes in the widest load
LINE = 128  # bytes in a cache line
HOPPER_SHARED = 228 << 10  # bytes on an SM


class Element(NamedTuple):
    """An element's type in CUDA, and its size in bytes."""

    c_type: str
    size: int


class Array(NamedTuple):
    """Where one of a map's arrays lies."""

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
    """How a flat array is cut: `head` single elements, then `packs` whole packs, and then the rest."""

    head: int
    packs: int
    aligned: tuple[bool, ...]  # for each input


def room_for(blocks: int, shared_per_sm: int) -> int:
    """Return the shared memory that each block must reserve for just `blocks` of them to fit on an SM."""
    return shared_per_sm // (blocks + 1) // 1024 * 1024


# begin: best shape
def best_shape(out: Element, inputs: Sequence[Element]) -> Shape:
    """Choose 16-byte accesses on the widest type, and at least 16 bytes of loads in flight in each thread."""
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
    if head < items:
        head += LINE // size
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
        """Return the `#define` lines that the flat and the strided kernels share."""
        scalars = " ".join(f"X(s{i}, {c_type})" for i, c_type in enumerate(self.scalars))
        values = {"NAME": self.name, "Out": self.out.c_type, "EXPRESSION": f"(Out)({self.code})"}
        return self.header + defines(**values, **{"SCALARS(X)": scalars})

    def kernel(
        self, aligned: tuple[bool, ...] | None = None, ragged: bool = False, sticky: bool = False
    ) -> Kernel:
        """Return map.cu specialized for this map. `aligned` is for each input, and true by default."""
        inputs = enumerate(zip(self.inputs, aligned or (True,) * len(self.inputs), strict=True))
        uniforms = enumerate(self.uniforms, len(self.inputs))
        values = {
            "INPUTS(X)": " ".join(
                f"X(x{i}, {element.c_type}, {int(is_aligned)})" for i, (element, is_aligned) in inputs
            ),
            "UNIFORMS(X)": " ".join(f"X(x{i}, {element.c_type})" for i, element in uniforms),
            "ITEMS": self.shape.items,
            "UNROLL": self.shape.unroll,
            "STEPS": self.shape.steps,
            "RAGGED": ragged,
            "STICKY": sticky,
        }
        shared_bytes = self.shape.shared_bytes
        if sticky and self.shape.sticky_blocks:
            shared_bytes = room_for(self.shape.sticky_blocks, HOPPER_SHARED)
        prelude = self.defines() + defines(**values)
        return shared_kernel("common/maps/map.cu", self.name, self.shape.threads, prelude, shared_bytes)

    def planned(
        self, count: int, arrays: Sequence[Array], scalars: Sequence[Part], stretch: int | None
    ) -> Launch:
        """Plan the launch over `count` contiguous elements.

        `arrays` are the output, the inputs and the uniforms. `stretch` is the device's `sticky_stretch`.
        """
        items, unroll, steps, threads, _, may_stick, _ = self.shape
        sizes = [element.size for element in self.inputs]
        out_offset, *input_offsets = [array.offset for array in arrays]
        head, packs, aligned = split(count, items, out_offset, self.out.size, input_offsets, sizes)
        tail = count - head - packs * items
        tile = threads * unroll * steps  # packs in a block
        blocks = -(-packs // tile) or 1
        ragged = bool(head or tail or packs % tile)

        if not may_stick:
            stretch = None
        loaded = items * sum(sizes)  # bytes for each pack
        release_from = blocks - (stretch or 0) // (tile * loaded)
        sticky = bool(stretch and all(aligned) and packs * loaded >= STICKY_FROM * stretch)

        # Each pointer starts after the head, except a uniform's, which has only one element.
        element_steps = [self.out.size, *sizes, *[0] * len(self.uniforms)]
        out, *inputs = (
            Addresses([array.slot], array.shift + head * step)
            for array, step in zip(arrays, element_steps, strict=True)
        )
        parts = [out, struct.pack("4q", head, packs, tail, release_from), *inputs, *scalars]
        return Launch(self.kernel(aligned, ragged, sticky), blocks, parts)
