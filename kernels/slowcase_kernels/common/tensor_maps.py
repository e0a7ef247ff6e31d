"""Describe matrices of 2-byte elements to Hopper's bulk copy engine."""

import ctypes
from functools import lru_cache
from typing import Any, NamedTuple

import torch

MAP_BYTES = 128
WORD_ELEMENTS = 8  # in 16 bytes, of which a pitch must be a multiple


class Matrix(NamedTuple):
    """A matrix as it lies in memory, whichever way round the tensor is. Sizes are in elements."""

    inner: int
    outer: int
    pitch: int


def as_rows(shape: tuple[int, ...], strides: tuple[int, ...]) -> Matrix | None:
    """Return the matrix, or None unless its rows are contiguous, apart, and whole 16-byte words in pitch."""
    outer, inner = shape
    pitch, step = strides
    if outer == 1:
        pitch = -(-inner // WORD_ELEMENTS) * WORD_ELEMENTS
    is_contiguous = step == 1 or inner == 1
    if is_contiguous and pitch % WORD_ELEMENTS == 0 and pitch >= inner:
        return Matrix(inner, outer, pitch)
    return None


@lru_cache(maxsize=4096)
def encode(address: int, matrix: Matrix, box_rows: int) -> bytes:
    """Return a map for boxes of 64 elements by `box_rows`. The arguments are all that it depends on."""
    from cuda.bindings import driver

    def attempt() -> Any:
        return driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            2,
            address,
            [driver.cuuint64_t(matrix.inner), driver.cuuint64_t(matrix.outer)],
            [driver.cuuint64_t(2 * matrix.pitch)],
            [driver.cuuint32_t(64), driver.cuuint32_t(box_rows)],
            [driver.cuuint32_t(1), driver.cuuint32_t(1)],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_NONE,  # it slows misaligned rows
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )

    error, encoded = attempt()
    if error == driver.CUresult.CUDA_ERROR_INVALID_CONTEXT:
        torch.cuda.current_stream().query()  # binds one, in a thread that has not used the GPU yet
        error, encoded = attempt()
    if error != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"The driver refused to describe {matrix} for bulk copies: {error.name}.")
    return ctypes.string_at(encoded.getPtr(), MAP_BYTES)
