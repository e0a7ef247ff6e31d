"""Choose the kernels that multiply two matrices on one GPU."""

import warnings
from contextlib import suppress
from functools import cache

import torch

from slowcase_kernels.common import compiler
from slowcase_kernels.gemm import plans, portable, split_fp32, staging
from slowcase_kernels.gemm.plans import MATMUL, MAX_EXTENT, PLAIN

torch_mm = torch.mm  # a program may put ours in its place


def sms_for(a: torch.Tensor, b: torch.Tensor) -> int | None:
    """Return the GPU's number of SMs, or None where the Hopper kernels cannot run this matmul."""
    return plans.hopper_sms(a.get_device()) if max(*a.shape, b.shape[1]) <= MAX_EXTENT else None


def _single(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, sms: int | None) -> None:
    """Multiply in fp32: in fp16 parts where that pays, and never through TF32."""
    if sms and split_fp32.suits(len(a), b.shape[1], len(b)):
        with suppress(torch.OutOfMemoryError):  # for the parts; the ways below need no scratch
            split_fp32.multiply(a, b, out)
            return
    if torch.backends.cuda.matmul.fp32_precision != "tf32":
        torch_mm(a.detach(), b.detach(), out=out)
    else:  # torch would round the operands to ten bits
        portable.by_pointers(a, b, out, split_fp32.IN_DOUBLE, in_double=bool(sms))


@cache
def _has_triton() -> bool:
    """Say whether Triton can run, and warn once if it cannot."""
    if lack := compiler.triton_lacks():
        warnings.warn(f"matmul hands some matmuls to torch: {lack}.", stacklevel=1)
    return not lack


def _without_triton(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    """Multiply through torch, in fp64 if it would otherwise use TF32."""
    if a.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        out.copy_(a.double() @ b.double())
    else:
        torch_mm(a, b, out=out)


def multiply(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    """Multiply into an `out` that overlaps nothing, with the kernels that suit the type and the GPU."""
    sms = sms_for(a, b)
    if not (a.numel() and b.numel()):
        out.zero_()
    elif (out.dtype is torch.float32 or not sms) and not _has_triton():
        _without_triton(a.detach(), b.detach(), out)
    elif out.dtype is torch.float32:
        _single(a, b, out, sms)
    elif sms:
        if MATMUL.run((a, b), PLAIN, out, True) is None:
            torch_mm(a.detach(), b.detach(), out=out)
    else:
        portable.by_pointers(a, b, out, portable.tile_for(out))


def in_blocks(a: torch.Tensor, b: torch.Tensor) -> staging.Block:
    """Return a function that computes any block of the result, for `staging.multiply`."""
    sms = sms_for(a, b)
    if sms and a.dtype is torch.float32 and split_fp32.suits(len(a), b.shape[1], len(b)) and _has_triton():
        return split_fp32.in_blocks(a, b, sms)
    return lambda rows, columns, out: multiply(a[rows], b[:, columns], out)
