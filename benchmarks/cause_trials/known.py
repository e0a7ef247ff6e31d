"""Small versions of public reports that the rules were written for, and faults planted inside kernels."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from cause_trials import Trial
from cause_trials.planted import normal, raw

LOOSE = {"tolerance": 2e-2}


def square(body: str, size: int, block: tuple[int, int]) -> Callable[..., Tensor]:
    """Return a contender that runs a kernel with this body on square matrices, a tile of 32 x 32 a block."""
    head = 'extern "C" __global__ void kernel(float* y, const float* a, const float* b, int n)'
    kernel = cupy.RawKernel(f"{head} {{\n{body}\n}}", "kernel")

    def run(a: Tensor, b: Tensor | None = None) -> Tensor:
        y = torch.empty_like(a)
        pointers = (np.intp(tensor.data_ptr()) for tensor in (y, a, a if b is None else b))
        kernel((size // 32, size // 32), block, (*pointers, np.int32(size)))
        return y

    return run


def odd_vocabulary() -> Trial:
    """Return the trial of a linear layer of odd width, against a padded one."""

    def inputs() -> tuple[Tensor, Tensor]:
        return normal(2048, 768, dtype=torch.half), normal(50304, 768, dtype=torch.half)

    def odd(x: Tensor, weight: Tensor) -> Tensor:
        return functional.linear(x, weight[:50257])

    def padded(x: Tensor, weight: Tensor) -> Tensor:
        return functional.linear(x, weight)[:, :50257]

    return Trial("lost alignment", odd, padded, inputs, {}, "tensorflow/models#7407")


def product_by_rows() -> Trial:
    """Return the trial of a matmul whose warps span 32 rows, against one whose warps span 32 columns."""

    def matmul(row: str, column: str) -> Callable[..., Tensor]:
        body = f"""int i = blockIdx.{row} * 32 + threadIdx.{row};
            int j = blockIdx.{column} * 32 + threadIdx.{column};
            float sum = 0;
            for (int k = 0; k < n; k++) sum += a[i * n + k] * b[k * n + j];
            y[i * n + j] = sum;"""
        return square(body, 1024, (32, 32))

    def inputs() -> tuple[Tensor, Tensor]:
        return normal(1024, 1024), normal(1024, 1024)

    return Trial("uncoalesced access", matmul("x", "y"), matmul("y", "x"), inputs, {}, "siboehm/SGEMM_CUDA#7")


def unpadded_tile() -> Trial:
    """Return the trial of a transpose through a shared tile with no padding, against a padded one."""

    def transpose(pitch: int) -> Callable[..., Tensor]:
        body = f"""__shared__ float tile[32][{pitch}];
            int x = threadIdx.x, left = blockIdx.x * 32, top = blockIdx.y * 32;
            for (int r = threadIdx.y; r < 32; r += 8) tile[r][x] = a[(top + r) * n + left + x];
            __syncthreads();
            for (int r = threadIdx.y; r < 32; r += 8) y[(left + r) * n + top + x] = tile[x][r];"""
        return square(body, 4096, (32, 8))

    inputs = partial(normal, 4096, 4096)
    return Trial("bank conflicts", transpose(32), transpose(33), inputs, {}, "deepspeedai/DeepSpeed#8055")


def double_constants() -> Trial:
    """Return the trial of a float kernel with double constants, against one with float constants."""

    def rounds(suffix: str) -> Callable[[Tensor], Tensor]:
        return raw(
            "float v = x[i]; for (int r = 0; r < 32; r++) "
            f"v = (0.1{suffix} * v + 0.3{suffix}) * v + 0.2{suffix}; y[i] = v;"
        )

    inputs = partial(torch.rand, 1 << 24, device="cuda")
    return Trial("fp64", rounds(""), rounds("f"), inputs, {}, "numba/numba#4676")


def channels_first() -> Trial:
    """Return the trial of an fp16 convolution with channels first, against one with channels last."""

    def inputs() -> tuple[Tensor, ...]:
        x, weight = normal(64, 128, 56, 56, dtype=torch.half), normal(128, 128, 3, 3, dtype=torch.half)
        return x, weight, *(tensor.to(memory_format=torch.channels_last) for tensor in (x, weight))

    def first(*tensors: Tensor) -> Tensor:
        return functional.conv2d(tensors[0], tensors[1], padding=1)

    def last(*tensors: Tensor) -> Tensor:
        return functional.conv2d(tensors[2], tensors[3], padding=1)

    return Trial("layout conversions", first, last, inputs, LOOSE, "keras-team/keras#22324")


def grouped_heads() -> Trial:
    """Return the trial of fp32 attention with grouped heads, against the same with its heads repeated."""

    def inputs() -> tuple[Tensor, ...]:
        return normal(2, 32, 1024, 64), normal(2, 8, 1024, 64), normal(2, 8, 1024, 64)

    def repeated(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(
            q, k.repeat_interleave(4, 1), v.repeat_interleave(4, 1)
        )

    grouped = partial(functional.scaled_dot_product_attention, enable_gqa=True)
    return Trial(
        "unfused attention", grouped, repeated, inputs, {"tolerance": 1e-4}, "pytorch/pytorch#181528"
    )


def pageable_download() -> Trial:
    """Return the trial of a download into pageable memory, against one into pinned memory."""
    pinned = torch.empty(1 << 22, pin_memory=True).numpy()

    def get(x: Tensor, out: Any = None) -> Any:
        return cupy.asarray(x).get(out=out)

    inputs = partial(normal, 1 << 22)
    return Trial("pageable copies", get, partial(get, out=pinned), inputs, {"check": False}, "cupy/cupy#1937")


@triton.jit
def _with_constant(y, x, stride: tl.constexpr):  # type: ignore[no-untyped-def]
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(y + at, tl.load(x + at + at // 65536 * stride))


@triton.jit(do_not_specialize=["stride"])
def _with_argument(y, x, stride):  # type: ignore[no-untyped-def]
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(y + at, tl.load(x + at + at // 65536 * stride))


def new_constants() -> Trial:
    """Return the trial of a Triton kernel that gets a new constant at each call, against an argument."""
    strides = itertools.count(2)

    def copy(kernel: Any, x: Tensor) -> Tensor:
        y = torch.empty_like(x)
        kernel[(64,)](y, x, next(strides))
        return y

    slow, fast = partial(copy, _with_constant), partial(copy, _with_argument)
    return Trial("compiling", slow, fast, partial(normal, 65536), {}, "triton-lang/triton#10872")


def one_counter() -> Trial:
    """Return the trial of a sum with an atomic for each thread, against one for each warp."""
    by_warp = "float v = x[i]; for (int d = 16; d; d /= 2) v += __shfl_down_sync(~0u, v, d);"
    slow = "atomicAdd(y, x[i]);"
    fast = f"{by_warp} if (threadIdx.x % 32 == 0) atomicAdd(y, v);"
    inputs = partial(torch.rand, 1 << 19, device="cuda")
    return Trial("contended atomics", raw(slow, results=1), raw(fast, results=1), inputs, LOOSE)


def few_rows_indexed() -> Trial:
    """Return the trial of adding into a few rows by sorting, against doing so by atomics."""

    def inputs() -> tuple[Tensor, Tensor]:
        return torch.randint(16, (1 << 16,), device="cuda"), normal(1 << 16, 64)

    def by_sorting(index: Tensor, rows: Tensor) -> Tensor:
        return rows.new_zeros(16, 64).index_put_((index,), rows, accumulate=True)

    def by_atomics(index: Tensor, rows: Tensor) -> Tensor:
        return rows.new_zeros(16, 64).index_add_(0, index, rows)

    return Trial("serialized duplicates", by_sorting, by_atomics, inputs, LOOSE)


def variable_modulus() -> Trial:
    """Return the trial of dividing by a number known only at run time, against dividing by a constant."""

    def digits(base: str) -> Callable[[Tensor], Tensor]:
        loop = f"for (int r = 0; r < 6; r++) sum += rest % {base}, rest /= {base};"
        return raw(f"long long rest = i, sum = 0; {loop} y[i] = x[i] + sum;")

    return Trial("integer division", digits("(n >> 20)"), digits("16"), partial(normal, 1 << 24))


def branch_by_lane() -> Trial:
    """Return the trial of a branch that divides each warp, against one that whole warps take."""

    def work(index: str) -> Callable[[Tensor], Tensor]:
        branches = " else ".join(
            f"if (j % 4 == {way}) for (int r = 0; r < n >> {16 + way % 2}; r++) v = v * 0.{way + 1}f + {way};"
            for way in range(4)
        )
        return raw(f"int j = {index}; float v = x[j]; {branches} y[j] = v;")

    by_warp = "(i & ~127) + i % 32 * 4 + i / 32 % 4"
    return Trial("divergence", work("i"), work(by_warp), partial(normal, 1 << 23))


def hoarded_shared_memory() -> Trial:
    """Return the trial of a copy that asks for shared memory and uses none, against one that does not ask."""
    source = """extern "C" __global__ void kernel(float4* y, const float4* x) {
        y[blockIdx.x * 128 + threadIdx.x] = x[blockIdx.x * 128 + threadIdx.x];
    }"""
    kernel = cupy.RawKernel(source, "kernel")

    def copy(shared_bytes: int, x: Tensor) -> Tensor:
        y = torch.empty_like(x)
        kernel(
            (len(x) // 512,), (128,), (np.intp(y.data_ptr()), np.intp(x.data_ptr())), shared_mem=shared_bytes
        )
        return y

    return Trial("low occupancy", partial(copy, 48 << 10), partial(copy, 0), partial(normal, 1 << 25))


@triton.jit
def _matmul(c, a, b, down, across, n: tl.constexpr):  # type: ignore[no-untyped-def]
    rows = tl.program_id(0) * 128 + tl.arange(0, 128)
    columns = tl.program_id(1) * 128 + tl.arange(0, 128)
    total = tl.zeros((128, 128), tl.int32)
    for start in range(0, n, 64):
        k = start + tl.arange(0, 64)
        left = tl.load(a + rows[:, None] * n + k[None, :])
        total += tl.dot(left, tl.load(b + k[:, None] * down + columns[None, :] * across))
    tl.store(c + rows[:, None] * n + columns[None, :], total)


def operand_by_rows() -> Trial:
    """Return the trial of an int8 matmul whose second operand lies by rows, against one by columns."""

    def inputs() -> tuple[Tensor, ...]:
        a, b = torch.randint(-9, 9, (2, 4096, 4096), dtype=torch.int8, device="cuda")
        return a, b, b.T.contiguous().T

    def matmul(which: int, *tensors: Tensor) -> Tensor:
        c = tensors[0].new_empty(4096, 4096, dtype=torch.int32)
        _matmul[32, 32](c, tensors[0], tensors[which], *tensors[which].stride(), 4096, num_warps=8)
        return c

    return Trial("rearranged operands", partial(matmul, 1), partial(matmul, 2), inputs)


def transposed_operand() -> Trial:
    """Return the trial of adding a transposed operand, against adding a contiguous one."""

    def inputs() -> tuple[Tensor, ...]:
        a, b = normal(8192, 8192, dtype=torch.half), normal(8192, 8192, dtype=torch.half)
        return a, b.T, b.T.contiguous()

    return Trial("uncoalesced access", lambda a, b, c: a + b, lambda a, b, c: a + c, inputs)


def double_in_a_template() -> Trial:
    """Return the trial of a CuPy template with double constants, against one with float constants."""

    def polynomial(suffix: str) -> Callable[[Tensor], Any]:
        operation = (
            f"T v = x; for (int r = 0; r < 32; r++) v = v * 0.5{suffix} * 0.9{suffix} + 0.1{suffix}; y = v"
        )
        kernel = cupy.ElementwiseKernel("T x", "T y", operation, "polynomial")
        return lambda x: kernel(cupy.asarray(x))

    return Trial("fp64", polynomial(""), polynomial("f"), partial(normal, 1 << 24), LOOSE)


def emptied_cache() -> Trial:
    """Return the trial of a sum that empties torch's cache, against one that does not."""

    def emptying(x: Tensor) -> Tensor:
        total = (x * x).sum()
        torch.cuda.empty_cache()
        return total

    return Trial("allocator churn", emptying, lambda x: (x * x).sum(), partial(normal, 1 << 25))


REPORTS = [
    odd_vocabulary,
    product_by_rows,
    unpadded_tile,
    double_constants,
    channels_first,
    grouped_heads,
    pageable_download,
    new_constants,
]
PLANTED = [
    one_counter,
    few_rows_indexed,
    variable_modulus,
    branch_by_lane,
    hoarded_shared_memory,
    operand_by_rows,
    transposed_operand,
    double_in_a_template,
    emptied_cache,
]
