"""NVIDIA's driver library, for what torch does not offer. It needs no torch itself."""

import ctypes
from functools import cache


@cache
def libcuda() -> ctypes.CDLL:
    """Raises OSError where there is no driver."""
    return ctypes.CDLL("libcuda.so.1")
