"""Describe matrices of 2-byte elements to Hopper's bulk copy engine."""

import ctypes
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

# From the driver's CUtensorMap enums. Promoting L2 requests to 256 bytes slows rows that are not aligned.
UINT16, SWIZZLE_128_BYTES, NO_PROMOTION = 1, 3, 0
INVALID_CONTEXT = 201
MAP_BYTES = 128  # and its alignment, in CUDA 13's header


class Matrix(NamedTuple):
    """In elements, whichever way round the tensor is."""

    inner: int
    outer: int
    pitch: int


def as_rows(shape: tuple[int, ...], strides: tuple[int, ...]) -> Matrix | None:
    """None unless its rows are contiguous, apart, and a multiple of 16 bytes from each other."""
    (outer, inner), (pitch, step) = shape, strides
    if outer == 1:
        pitch = -(-inner // 8) * 8
    return (
        Matrix(inner, outer, pitch)
        if (step == 1 or inner == 1) and pitch % 8 == 0 and pitch >= inner
        else None
    )


@cache
def _encoder() -> Any:
    return ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled


@lru_cache(maxsize=4096)
def encode(address: int, matrix: Matrix, box_rows: int) -> bytes:
    """A map for boxes of 64 elements by `box_rows`. The arguments are all that it depends on."""
    memory = ctypes.create_string_buffer(2 * MAP_BYTES)
    aligned = ctypes.c_void_p(-(-ctypes.addressof(memory) // MAP_BYTES) * MAP_BYTES)
    sizes, box = (ctypes.c_uint64 * 2)(matrix.inner, matrix.outer), (ctypes.c_uint32 * 2)(64, box_rows)
    pitch, steps = (ctypes.c_uint64 * 1)(2 * matrix.pitch), (ctypes.c_uint32 * 2)(1, 1)
    layout = (ctypes.c_void_p(address), sizes, pitch, box, steps)
    arguments = (aligned, UINT16, 2, *layout, 0, SWIZZLE_128_BYTES, NO_PROMOTION, 0)
    if (error := _encoder()(*arguments)) == INVALID_CONTEXT:
        torch.cuda.current_stream().query()  # binds one, in a thread that has not used the GPU yet
        error = _encoder()(*arguments)
    if error:
        raise RuntimeError(f"The driver refused to describe {matrix} for bulk copies, with error {error}.")
    return ctypes.string_at(aligned, MAP_BYTES)
