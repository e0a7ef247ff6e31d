"""What `matmul` is raced against, beside `torch.mm`."""

import ctypes
import importlib
from ctypes import byref, c_float, c_void_p
from functools import cache

import torch

from slowcase_kernels.common.torch_internals import current_stream
from slowcase_kernels.gemm import staging

# From cublas_api.h and library_types.h.
CUDA_TYPES = {torch.float16: 2, torch.bfloat16: 14}
COMPUTE_32F, GEMM_AUTOTUNE = 68, 999


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"cuBLAS failed with status {status}")


@cache
def _cublas() -> tuple[ctypes.CDLL, c_void_p]:
    """torch's library, with a handle of our own: it keeps the tuning, which torch's must not see."""
    if (major := int((torch.version.cuda or "0").split(".")[0])) < 13:
        raise NotImplementedError("cuBLAS autotunes from CUDA 13 on")
    library, handle = ctypes.CDLL(f"libcublas.so.{major}"), c_void_p()
    _check(library.cublasCreate_v2(byref(handle)))
    return library, handle


def tuned_cublas(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """cuBLAS times cuBLASLt's kernels on each new shape. `a` is dense; `b` is too, or is transposed."""
    (m, k), n, kind = a.shape, b.shape[1], CUDA_TYPES[a.dtype]
    (library, handle), out, is_turned = _cublas(), a.new_empty(m, n), not b.is_contiguous()
    _check(library.cublasSetStream_v2(handle, c_void_p(current_stream(a.get_device()))))
    # cuBLAS is column-major, so it computes the transpose, from b times a.
    first = c_void_p(b.data_ptr()), kind, k if is_turned else n
    second, result = (c_void_p(a.data_ptr()), kind, k), (c_void_p(out.data_ptr()), kind, n)
    product = int(is_turned), 0, n, m, k, byref(c_float(1)), *first, *second, byref(c_float(0)), *result
    _check(library.cublasGemmEx(handle, *product, COMPUTE_32F, GEMM_AUTOTUNE))
    return out


def deep_gemm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Compiled for these very sizes."""
    if a.dtype != torch.bfloat16:
        raise NotImplementedError("DeepGEMM has no fp16 product")
    try:
        library = importlib.import_module("deep_gemm")
    except ModuleNotFoundError as error:
        raise NotImplementedError(f"{error.name} is not installed") from None
    out = a.new_empty(len(a), b.shape[1])
    library.bf16_gemm_nn(a, b, out, compiled_dims="mnk")
    return out


def tf32(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, "tf32"
    try:
        return a @ b
    finally:
        settings.fp32_precision = before


def plain_remedy(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """For pinned operands: copy in, multiply, copy back."""
    out = torch.empty(len(a), b.shape[1], pin_memory=True)
    return out.copy_(a.cuda(non_blocking=True) @ b.cuda(non_blocking=True))


def staged_cublas(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    def in_blocks(left: torch.Tensor, right: torch.Tensor) -> staging.Block:
        return lambda rows, columns, block: torch.mm(left[rows], right[:, columns], out=block)

    out = torch.empty(len(a), b.shape[1], pin_memory=True)
    staging.multiply(a, b, out, in_blocks)
    return out
