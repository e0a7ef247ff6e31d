"""Choose the kernel for arrays of any strides, and plan its launch. All of it is arithmetic on sizes."""

import math
import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from slowcase_kernels.common.compiler import defines
from slowcase_kernels.common.maps.mapping import WORD, Array, Element, Map, best_shape
from slowcase_kernels.common.plans import Addresses, Launch, Part, divisor
from slowcase_kernels.common.runtime import shared_kernel

THREADS = 128
IN_FLIGHT = 32  # bytes of loads, in each thread
LEAST_UNROLL = 2
MOST_UNROLL = 8
LEAST_TURNED = 16  # elements along each of the two axes
MOST_TURNED = 3  # inputs that pass through shared memory
# Rows under SHORT_ROW elements take packs that divide them. So do rows under LONG_ROW, if such a pack has
# LEAST_PACK_BYTES.
SHORT_ROW = 64
LONG_ROW = 1024
LEAST_PACK_BYTES = 4
# The side of a turned tile, in elements: of up to two bytes, and wider.
NARROW_TILE = 64
WIDE_TILE = 32
BITS = {1: "u8", 2: "u16", 4: "u32", 8: "u64", 16: "uint4"}


class Axis(NamedTuple):
    """One axis of the walk over all of a map's arrays."""

    size: int
    strides: tuple[int, ...]  # the output's, and then each input's


def array_of(slot: int, tensor: torch.Tensor, rank: int, alignment: int = 16) -> Array:
    """Describe the tensor in a slot, broadcast to `rank` axes."""
    steps = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return Array(slot, [0] * (rank - tensor.ndim) + steps, tensor.data_ptr() % alignment)


def merged(shape: Sequence[int], arrays: Sequence[Array]) -> list[Axis]:
    """Return the fewest axes that walk the same elements, innermost in the output first."""
    given = [
        Axis(size, tuple(array.strides[at] for array in arrays)) for at, size in enumerate(shape) if size > 1
    ]
    axes: list[Axis] = []
    for axis in sorted(given, key=lambda axis: axis.strides[0]):
        if axes and axis.strides == tuple(axes[-1].size * stride for stride in axes[-1].strides):
            axes[-1] = Axis(axes[-1].size * axis.size, axes[-1].strides)
        else:
            axes.append(axis)
    return axes or [Axis(1, (1,) * len(arrays))]


def _mode(strides: Sequence[int], counted: Sequence[int], offset: int, items: int) -> str:
    """Return how an array's packs are reached, as a Mode of strides.cuh.

    Packs start where the strides that are `counted` in add up to a multiple of `items`.
    """
    if strides[0] == 0:
        return "REPEATED"
    in_step = all((stride - step) % items == 0 for stride, step in zip(strides, counted, strict=True))
    return "PACKED" if strides[0] == 1 and in_step and offset % items == 0 else "GATHERED"


class Strided:
    """The planner of a map over arrays that are not flat. Array 0 is the output."""

    def __init__(
        self, mapped: Map, axes: list[Axis], arrays: Sequence[Array], scalars: Sequence[Part]
    ) -> None:
        self._map = mapped
        self._axes = axes
        self._arrays = arrays
        self._scalars = scalars
        self._elements = [mapped.out, *mapped.inputs, *mapped.uniforms]
        self._offsets = [
            array.offset // element.size for array, element in zip(arrays, self._elements, strict=True)
        ]
        self._widest = max(element.size for element in self._elements)

    def _strides(self, array: int) -> list[int]:
        return [axis.strides[array] for axis in self._axes]

    def _launch(
        self,
        stem: str,
        blocks: int,
        extent: int,
        sizes: list[int],
        modes: list[str],
        shared: int,
        **values: int,
    ) -> Launch:
        """Specialize the kernel in `stem`.cu, and pack strides.cuh's Arguments for it."""
        strides = [self._strides(array) for array in range(len(modes))]
        reach = max(
            sum(axis.size * step for axis, step in zip(self._axes, steps, strict=True)) for steps in strides
        )
        inputs = enumerate(zip(self._elements[1:], modes[1:], strict=True))
        input_list = " ".join(f"X(x{i}, {element.c_type}, {mode})" for i, (element, mode) in inputs)
        name = f"{self._map.name}_{stem}"
        prelude = replace(self._map, name=name).defines() + defines(
            **{"INPUTS(X)": input_list},
            OUT_MODE=modes[0],
            RANK=len(sizes),
            Index="u32" if max(reach, extent, math.prod(sizes)) < 2**31 else "u64",
            **values,
        )
        numbers = [self._axes[0].size, extent, *(number for size in sizes for number in divisor(size))]
        numbers += [stride for steps in strides for stride in steps]
        addresses = [Addresses([array.slot], array.shift) for array in self._arrays]
        kernel = shared_kernel(f"common/maps/{stem}.cu", name, THREADS, prelude, shared)
        return Launch(kernel, blocks, [struct.pack(f"{len(numbers)}Q", *numbers), *addresses, *self._scalars])

    def in_order(self) -> Launch:
        """Plan a launch of strided.cu, which takes any strides."""
        width, *outer = [axis.size for axis in self._axes]
        items = WORD // self._widest

        def modes(sizes: list[int], items: int) -> list[str]:
            counted = [math.prod(sizes[:axis]) for axis in range(len(sizes))]
            return [_mode(self._strides(i), counted, offset, items) for i, offset in enumerate(self._offsets)]

        # On short rows, narrower packs cost less than many that pass a row's end.
        whole = math.gcd(width, items)
        if width < SHORT_ROW or (width < LONG_ROW and whole * self._widest >= LEAST_PACK_BYTES):
            items = whole
        # Count so that the output's packs are whole: with rows rounded up if they are padded.
        while True:
            ways = [[-(-width // items) * items, *outer], [width, *outer]]
            sizes = next((sizes for sizes in ways if modes(sizes, items)[0] == "PACKED"), None)
            if sizes or items == 1:
                break
            items //= 2
        sizes = sizes or ways[0]
        loaded = items * sum(element.size for element in self._elements[1:])
        unroll = min(MOST_UNROLL, max(LEAST_UNROLL, IN_FLIGHT // loaded))
        extent = math.prod(sizes)
        blocks = -(-extent // (THREADS * unroll * items))
        shape = {"ITEMS": items, "UNROLL": unroll, "RAGGED": width % items > 0}
        return self._launch("strided", blocks, extent, sizes, modes(sizes, items), 0, **shape)

    def turned(self) -> Launch | None:
        """Plan a launch of turned.cu.

        Return None unless an input is contiguous along another axis than the output, and both axes are long.
        """
        inner, *others = self._axes
        inputs = range(1, len(self._arrays))

        def turned_along(axis: Axis) -> list[int]:
            return [
                i for i in inputs if axis.strides[i] == 1 < inner.strides[i] and axis.size >= LEAST_TURNED
            ]

        second = max(others, key=lambda axis: len(turned_along(axis)), default=inner)
        chosen = turned_along(second)[:MOST_TURNED]
        if inner.size < LEAST_TURNED or not chosen:
            return None
        self._axes = [inner, second, *(axis for axis in others if axis is not second)]
        tile = NARROW_TILE if self._widest <= 2 else WIDE_TILE
        items = WORD // self._widest

        def mode(array: int) -> str:
            strides = self._strides(array)
            length = inner.size
            if array in chosen:
                strides[0], strides[1] = strides[1], strides[0]
                length = second.size
            if length % items and strides[0]:
                return "GATHERED"
            return _mode(strides, [1] + [0] * (len(strides) - 1), self._offsets[array], items)

        while items > 1 and mode(0) != "PACKED":
            items //= 2
        modes = [mode(0)]
        shared = 0
        for array in inputs:  # after an input's mode comes its tile's place in shared memory, or -1
            if array in chosen:
                modes.append(f"{mode(array)}, {shared}")
                shared += tile * tile * self._elements[array].size
            else:
                modes.append(f"{mode(array)}, -1")
        sizes = [-(-axis.size // tile) if at < 2 else axis.size for at, axis in enumerate(self._axes)]
        return self._launch(
            "turned", math.prod(sizes), second.size, sizes, modes, shared, ITEMS=items, TILE=tile
        )


def is_flat(axes: Sequence[Axis], streams: int) -> bool:
    """Say whether the output and the first `streams` inputs are each one run of memory."""
    return len(axes) == 1 and set(axes[0].strides[: 1 + streams]) == {1}


def launch(
    mapped: Map, shape: Sequence[int], arrays: Sequence[Array], scalars: Sequence[Part], stretch: int | None
) -> Launch:
    """Plan a map with the kernel that suits its arrays.

    `arrays` are the output, which is not empty, and then the map's inputs and uniforms.
    """
    axes = merged(shape, arrays)
    if is_flat(axes, len(mapped.inputs)):
        return mapped.planned(axes[0].size, arrays, scalars, stretch)
    strided = Strided(mapped, axes, arrays, scalars)
    return strided.turned() or strided.in_order()


def copy(name: str, shape: Sequence[int], itemsize: int, target: Array, source: Array) -> Launch:
    """Plan a copy of the elements' bits, whatever their type. `name` starts the kernel's name."""
    element = Element(BITS[itemsize], itemsize)
    identity = Map(name, "x0", element, [element], best_shape(element, [element]))
    return launch(identity, shape, [target, source], [], None)
