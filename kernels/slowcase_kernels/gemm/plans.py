"""Plan a half-precision matmul on Hopper: (a, b) or (a, b, bias), where `a` may have leading axes."""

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
from slowcase_kernels.gemm.hopper import TYPES, HalfMatmul, Operand, Slots
from slowcase_kernels.gemm.tiling import Tiling

MAX_EXTENT = 2**31 - 1024  # bulk copies take 32-bit coordinates
LONG_ROW = 512  # elements, from which a copy's rows are padded to whole cache lines
# The options. With LINEAR, b is a linear layer's weight, which is the transpose of a matmul's b.
PLAIN = 0
LINEAR = 1
BIAS_SLOT = 2


@cache
def hopper_sms(device: int) -> int | None:
    """Return the number of SMs of a Hopper GPU, or None for any other."""
    card = torch.cuda.get_device_properties(device)
    return card.multi_processor_count if (card.major, card.minor) == (9, 0) else None


@lru_cache(maxsize=4096)
def _tiling(matmul: costs.Matmul, sms: int) -> Tiling:
    return costs.choose(matmul, sms)


def _matrix_strides(tensor: torch.Tensor) -> tuple[int, int] | None:
    """Return a tensor's two strides with its leading axes taken as one, or None if they cannot be."""
    leading = [
        (size, step) for size, step in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1
    ]
    if any(outer != size * step for (_, outer), (size, step) in pairwise(leading)):
        return None
    return leading[-1][1] if leading else tensor.stride(-2), tensor.stride(-1)


def as_operand(x: torch.Tensor) -> Operand | None:
    """Describe a tensor whose last axis is K. Return None if bulk copies cannot read it."""
    steps = _matrix_strides(x)
    if not steps or x.data_ptr() % 16:
        return None
    return Operand.of((math.prod(x.shape[:-1]), x.shape[-1]), steps)


def _realigned(x: torch.Tensor, slot: int, scratch: int) -> tuple[Operand, Launch, int]:
    """Plan a copy with aligned rows into the slot `scratch`, and return its operand, launch and bytes.

    Copying is faster than multiplying with narrow loads.
    """
    is_turned = x.ndim == 2 and x.stride(0) == 1 != x.stride(1)
    rows = x.T if is_turned else x
    *leading, width = rows.shape
    multiple = 64 if width >= LONG_ROW else 8  # whole cache lines, where they waste little
    pitch = -(-width // multiple) * multiple
    count = math.prod(leading)
    steps = [pitch * math.prod(leading[axis + 1 :]) for axis in range(len(leading))]
    source = strides.array_of(slot, rows, rows.ndim)
    copy = strides.copy("matmul_copy", rows.shape, 2, Array(scratch, [*steps, 1], 0), source)
    return Operand(Matrix(width, count, pitch), along_k=not is_turned), copy, 2 * count * pitch


def _fits(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor | None) -> bool:
    """Say whether the shapes fit together and suit the kernel. `b` has K last."""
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
    a, b = operands[0], operands[1]
    bias = operands[BIAS_SLOT] if len(operands) > BIAS_SLOT else None
    if len(dtypes) > 1 or a.dtype not in TYPES or b.ndim != 2:
        return None
    sms = hopper_sms(a.get_device())
    if not sms:
        return None
    if option != LINEAR:
        b = b.T  # from here on, both have K last
    if not _fits(a, b, bias, out):
        return None

    result_slot = len(operands)
    launches: list[Launch] = []
    scratch: list[int] = []
    readable: list[Operand] = []
    slots: list[int] = []  # of each operand, or of its aligned copy
    for slot, tensor in enumerate((a, b)):
        operand = as_operand(tensor)
        if operand:
            slots.append(slot)
        else:
            copy_slot = result_slot + 1 + len(scratch)
            operand, copy, size = _realigned(tensor, slot, copy_slot)
            slots.append(copy_slot)
            launches.append(copy)
            scratch.append(size)
        readable.append(operand)

    left, right = readable
    m = math.prod(a.shape[:-1])
    n, k = b.shape
    form = Form.of(torch.empty(*a.shape[:-1], n, dtype=a.dtype, device="meta") if out is None else out)
    out_strides = (n, 1) if out is None else out.stride()
    is_aligned = n % 8 == 0 and (out is None or out.data_ptr() % 16 == 0)
    out_rows = as_rows((m, n), out_strides) if is_aligned else None
    if tiling is None:
        pitches = (left.matrix.pitch, right.matrix.pitch)
        tiling = _tiling(costs.Matmul(m, n, k, *pitches, left.along_k, bool(out_rows)), sms)
    matmul = HalfMatmul((m, n, k), (left, right), out_rows, a.dtype, tiling, sms, biased=bias is not None)
    partials_slot = result_slot + 1 + len(scratch)
    launches += matmul.launches(Slots(slots[0], slots[1], BIAS_SLOT, result_slot, partials_slot), out_strides)
    return Plan(a.device, form, launches, scratch + matmul.scratch)


MATMUL = Operation(plan, gradient="matmul")
