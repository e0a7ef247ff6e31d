"""The fixes from the casebook, as functions. Nothing compiles or touches a GPU at import."""

from slowcase_kernels.concat.function import cat
from slowcase_kernels.elementwise.function import transform
from slowcase_kernels.gemm.function import linear, matmul
from slowcase_kernels.patching import patch
from slowcase_kernels.plasma.function import sheath

__all__ = ["cat", "linear", "matmul", "patch", "sheath", "transform"]
