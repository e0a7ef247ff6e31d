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
COMPUTE_32F = 68
GEMM_AUTOTUNE = 999
AUTOTUNES_FROM = 13  # CUDA's major version


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"cuBLAS failed with status {status}")


@cache
def _cublas() -> tuple[ctypes.CDLL, c_void_p]:
    """Return torch's library, with a handle of our own: that keeps the tuning, which torch's must not see."""
    major = int((torch.version.cuda or "0").split(".")[0])
    if major < AUTOTUNES_FROM:
        raise NotImplementedError("cuBLAS autotunes from CUDA 13 on")
    library = ctypes.CDLL(f"libcublas.so.{major}")
    handle = c_void_p()
    _check(library.cublasCreate_v2(byref(handle)))
    return library, handle


def tuned_cublas(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Multiply with cuBLAS's autotuning, which times cuBLASLt's kernels on each new shape.

    `a` is dense. So is `b`, or its transpose.
    """
    m, k = a.shape
    n = b.shape[1]
    kind = CUDA_TYPES[a.dtype]
    library, handle = _cublas()
    out = a.new_empty(m, n)
    is_turned = not b.is_contiguous()
    _check(library.cublasSetStream_v2(handle, c_void_p(current_stream(a.get_device()))))
    # cuBLAS is column-major, so it computes the transpose, from b times a.
    first = c_void_p(b.data_ptr()), kind, k if is_turned else n
    second = c_void_p(a.data_ptr()), kind, k
    result = c_void_p(out.data_ptr()), kind, n
    arguments = int(is_turned), 0, n, m, k, byref(c_float(1)), *first, *second, byref(c_float(0)), *result
    _check(library.cublasGemmEx(handle, *arguments, COMPUTE_32F, GEMM_AUTOTUNE))
    return out


def deep_gemm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Multiply with DeepGEMM, compiled for these very sizes."""
    if a.dtype != torch.bfloat16:
        raise NotImplementedError("DeepGEMM has no fp16 matmul")
    try:
        library = importlib.import_module("deep_gemm")
    except ModuleNotFoundError as error:
        raise NotImplementedError(f"{error.name} is not installed") from None
    out = a.new_empty(len(a), b.shape[1])
    library.bf16_gemm_nn(a, b, out, compiled_dims="mnk")
    return out


def tf32(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Multiply with torch, letting it round the operands to TF32."""
    settings = torch.backends.cuda.matmul
    before = settings.fp32_precision
    settings.fp32_precision = "tf32"
    try:
        return a @ b
    finally:
        settings.fp32_precision = before


def plain_remedy(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Multiply pinned operands in the plain way: copy in, multiply, and copy back."""
    out = torch.empty(len(a), b.shape[1], pin_memory=True)
    return out.copy_(a.cuda(non_blocking=True) @ b.cuda(non_blocking=True))


def staged_cublas(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Multiply pinned operands with our staging, and cuBLAS for each block."""

    def in_blocks(left: torch.Tensor, right: torch.Tensor) -> staging.Block:
        return lambda rows, columns, block: torch.mm(left[rows], right[:, columns], out=block)

    out = torch.empty(len(a), b.shape[1], pin_memory=True)
    staging.multiply(a, b, out, in_blocks)
    return out
