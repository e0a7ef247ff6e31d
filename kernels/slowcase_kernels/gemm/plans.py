"""Plan a half-precision product on Hopper: (a, b) or (a, b, bias), where `a` may have leading axes."""

import math
from functools import cache, lru_cache
from itertools import pairwise

import torch

from slowcase_kernels.common.calls import Answer, Call, Operation
from slowcase_kernels.common.maps import strides
from slowcase_kernels.common.maps.mapping import Array
from slowcase_kernels.common.overlap import overlaps_itself
from slowcase_kernels.common.plans import Form, Launch, Plan
from slowcase_kernels.common.tensor_maps import Matrix, as_rows
from slowcase_kernels.gemm import costs
from slowcase_kernels.gemm.hopper import TYPES, HalfProduct, Operand, Slots
from slowcase_kernels.gemm.tiling import Tiling

MAX_EXTENT = 2**31 - 1024  # bulk copies take 32-bit coordinates
LONG_ROW = 512
PLAIN, LINEAR = 0, 1  # the options: a linear layer's weight is the transpose of b


@cache
def hopper_sms(device: int) -> int | None:
    card = torch.cuda.get_device_properties(device)
    return card.multi_processor_count if (card.major, card.minor) == (9, 0) else None


@lru_cache(maxsize=4096)
def _tiling(product: costs.Product, sms: int) -> Tiling:
    return costs.choose(product, sms)


def _matrix_strides(tensor: torch.Tensor) -> tuple[int, int] | None:
    """With its leading axes taken as one, if they can be."""
    leading = [
        (size, step) for size, step in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1
    ]
    if any(outer != size * step for (_, outer), (size, step) in pairwise(leading)):
        return None
    return leading[-1][1] if leading else tensor.stride(-2), tensor.stride(-1)


def as_operand(x: torch.Tensor) -> Operand | None:
    """Of a tensor whose last axis is K. None if bulk copies cannot read it."""
    steps = _matrix_strides(x)
    if not steps or x.data_ptr() % 16:
        return None
    return Operand.of((math.prod(x.shape[:-1]), x.shape[-1]), steps)


def _realigned(x: torch.Tensor, slot: int, scratch: int) -> tuple[Operand, Launch, int]:
    """A copy with aligned rows, and its bytes. That is faster than multiplying with narrow loads."""
    is_turned = x.ndim == 2 and x.stride(0) == 1 != x.stride(1)
    *leading, width = (rows := x.T if is_turned else x).shape
    multiple = 64 if width >= LONG_ROW else 8  # whole cache lines, where they waste little
    pitch, count = -(-width // multiple) * multiple, math.prod(leading)
    steps = [pitch * math.prod(leading[axis + 1 :]) for axis in range(len(leading))]
    source = strides.array_of(slot, rows, rows.ndim)
    copy = strides.copy("matmul_copy", rows.shape, 2, Array(scratch, [*steps, 1], 0), source)
    return Operand(Matrix(width, count, pitch), along_k=not is_turned), copy, 2 * count * pitch


def _fits(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor | None) -> bool:
    """`b` has K last."""
    if a.ndim < 2 or a.shape[-1] != b.shape[1] or not (a.numel() and b.numel()):
        return False
    if bias is not None and (bias.shape != (len(b),) or not bias.is_contiguous()):
        return False
    if out is not None and (out.shape != (*a.shape[:-1], len(b)) or out.ndim > 2 or overlaps_itself(out)):
        return False
    return max(a.numel() // a.shape[-1], *b.shape) <= MAX_EXTENT


def plan(call: Call, tiling: Tiling | None = None) -> Answer:
    """Plan with the cost model's tiling, unless one is given.

    No plan is put off: torch would take the call meanwhile, and it rounds differently.
    """
    operands, option, out, _ = call
    dtypes = {getattr(tensor, "dtype", None) for tensor in (*operands, operands[0] if out is None else out)}
    a, b, bias = operands[0], operands[1], operands[2] if len(operands) > 2 else None
    if len(dtypes) > 1 or a.dtype not in TYPES or b.ndim != 2 or not (sms := hopper_sms(a.get_device())):
        return None
    if not _fits(a, b := b if option == LINEAR else b.T, bias, out):
        return None

    result, launches, scratch, readable, slots = len(operands), [], list[int](), [], []
    for slot, tensor in enumerate((a, b)):
        operand = as_operand(tensor)
        slots.append(slot if operand else result + 1 + len(scratch))
        if not operand:
            operand, copy, size = _realigned(tensor, slot, slots[-1])
            launches.append(copy)
            scratch.append(size)
        readable.append(operand)
    (left, right), (n, k), m = readable, b.shape, math.prod(a.shape[:-1])
    form = Form.of(torch.empty(*a.shape[:-1], n, dtype=a.dtype, device="meta") if out is None else out)
    steps = (n, 1) if out is None else out.stride()
    is_aligned = n % 8 == 0 and (out is None or out.data_ptr() % 16 == 0)
    rows, pitches = as_rows((m, n), steps) if is_aligned else None, (left.matrix.pitch, right.matrix.pitch)
    tiling = tiling or _tiling(costs.Product(m, n, k, *pitches, left.along_k, bool(rows)), sms)
    product = HalfProduct((m, n, k), (left, right), rows, a.dtype, tiling, sms, biased=bias is not None)
    launches += product.launches(Slots(slots[0], slots[1], 2, result, result + 1 + len(scratch)), steps)
    return Plan(a.device, form, launches, scratch + product.scratch)


PRODUCT = Operation(plan, gradient="product")
