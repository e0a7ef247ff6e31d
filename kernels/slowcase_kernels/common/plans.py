"""A plan is data: what one call allocates and launches, complete but for its addresses and numbers.

A slot is a place in the list of the call's operands, then its result, then its scratch.
This file runs plans from Python, and native/plan.h does the same from C++.
"""

import ctypes
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from slowcase_kernels.common import tensor_maps
from slowcase_kernels.common.runtime import Kernel
from slowcase_kernels.common.tensor_maps import Matrix

SCALAR_FORMATS = {"u32": "I4x", "u64": "Q", "float": "f4x", "double": "d"}  # each takes 8 bytes


def divisor(value: int) -> tuple[int, int]:
    """Return the fields of divisor.cuh's Divisor: the value and its inverse."""
    return value, min(2**64 // value, 2**64 - 1)


class Addresses(NamedTuple):
    """Arguments that are the addresses of some slots."""

    slots: Sequence[int]
    shift: int = 0  # in bytes

    def pack(self, values: Sequence[Any]) -> bytes:
        """Return the addresses as bytes. `values` has each slot's address or number."""
        return struct.pack(f"{len(self.slots)}Q", *[values[slot] + self.shift for slot in self.slots])


class TensorMap(NamedTuple):
    """An argument that describes a slot's matrix to the bulk copy engine."""

    slot: int
    matrix: Matrix
    box_rows: int
    shift: int = 0

    def pack(self, values: Sequence[Any]) -> bytes:
        """Return the map of the matrix at the slot's address."""
        return tensor_maps.encode(values[self.slot] + self.shift, self.matrix, self.box_rows)


class Scalar(NamedTuple):
    """An argument that is a slot's number."""

    slot: int
    c_type: str
    inverted: bool = False  # in double, as torch does before it divides by a number

    def pack(self, values: Sequence[Any]) -> bytes:
        """Return the number in 8 bytes, converted as C would convert it."""
        value = values[self.slot]
        if self.inverted:
            value = 1 / float(value) if value else math.copysign(math.inf, value)
        if self.c_type == "float":
            value = ctypes.c_float(value).value  # overflows to infinity, where struct would raise
        elif self.c_type != "double":
            value = int(value) % (1 << int(self.c_type[1:]))
        return struct.pack(SCALAR_FORMATS[self.c_type], value)


Part = bytes | Addresses | TensorMap | Scalar


class Launch(NamedTuple):
    """One kernel's launch, complete but for the call's addresses and numbers."""

    kernel: Kernel
    blocks: int
    parts: Sequence[Part]  # of the kernel's struct or its parameters, in order
    shared_bytes: int = 0  # if not the kernel's own

    def pack(self, values: Sequence[Any]) -> bytes:
        """Return the kernel's arguments as bytes. `values` has each slot's address or number."""
        return b"".join([part if isinstance(part, bytes) else part.pack(values) for part in self.parts])

    def run(self, device: int, values: Sequence[Any]) -> None:
        """Queue the kernel on the device's current stream."""
        self.kernel.launch(device, self.blocks, self.pack(values), self.shared_bytes)


class Form(NamedTuple):
    """What it takes to allocate a tensor, but for its device."""

    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Form":
        """Return the form of an existing tensor."""
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)


class Plan(NamedTuple):
    """What one kind of call allocates and launches."""

    device: torch.device
    result: Form
    launches: Sequence[Launch]
    scratch: Sequence[int] = ()  # the bytes of each buffer
    in_place: bool = False  # whether `out` may be one of the operands

    def run(self, operands: Sequence[Any], out: torch.Tensor | None = None) -> torch.Tensor:
        """Allocate the scratch, and the result unless `out` is given; launch; and return the result."""
        if out is None:
            shape, strides, dtype = self.result
            out = torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
        scratch = [torch.empty(size, dtype=torch.uint8, device=self.device) for size in self.scratch]
        slots = (*operands, out, *scratch)
        values = [value.data_ptr() if isinstance(value, torch.Tensor) else value for value in slots]
        for launch in self.launches:
            launch.run(out.get_device(), values)
        return out
