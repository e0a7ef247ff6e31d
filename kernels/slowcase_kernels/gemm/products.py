"""Which kernels compute a product of two matrices on one GPU."""

import warnings
from contextlib import suppress
from functools import cache

import torch

from slowcase_kernels.common import compiler
from slowcase_kernels.gemm import plans, portable, split_fp32, staging
from slowcase_kernels.gemm.plans import MAX_EXTENT, PLAIN, PRODUCT

torch_mm = torch.mm  # a program may put ours in its place


def sms_for(a: torch.Tensor, b: torch.Tensor) -> int | None:
    """None where the Hopper kernels cannot run."""
    return plans.hopper_sms(a.get_device()) if max(*a.shape, b.shape[1]) <= MAX_EXTENT else None


def _single(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, sms: int | None) -> None:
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
    if lack := compiler.triton_lacks():
        warnings.warn(f"matmul hands some products to torch: {lack}.", stacklevel=1)
    return not lack


def _without_triton(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    if a.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        out.copy_(a.double() @ b.double())
    else:
        torch_mm(a, b, out=out)


def multiply(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
    sms = sms_for(a, b)
    if not (a.numel() and b.numel()):
        out.zero_()
    elif (out.dtype is torch.float32 or not sms) and not _has_triton():
        _without_triton(a.detach(), b.detach(), out)
    elif out.dtype is torch.float32:
        _single(a, b, out, sms)
    elif sms:
        if PRODUCT.run((a, b), PLAIN, out, True) is None:
            torch_mm(a.detach(), b.detach(), out=out)
    else:
        portable.by_pointers(a, b, out, portable.tile_for(out))


def in_blocks(a: torch.Tensor, b: torch.Tensor) -> staging.Block:
    sms = sms_for(a, b)
    if sms and a.dtype is torch.float32 and split_fp32.suits(len(a), b.shape[1], len(b)) and _has_triton():
        return split_fp32.in_blocks(a, b, sms)
    return lambda rows, columns, out: multiply(a[rows], b[:, columns], out)
