"""The five investigations, faults that we planted, and races between equals."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import numpy as np
import torch

from slowcase_kernels import matmul
from slowcase_kernels.concat.case import ladder as joins
from slowcase_kernels.concat.function import cat
from slowcase_kernels.elementwise.case import ladder as maps
from slowcase_kernels.elementwise.case import streams
from slowcase_kernels.gemm import portable
from slowcase_kernels.gemm.case import ladder as matmuls
from slowcase_kernels.gemm.case import peers, placement
from slowcase_kernels.plasma.case import ladder as plasma

Tensor = torch.Tensor
N = 1 << 25
EACH = "for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)"


def raw(body: str, element: str = "float", blocks: int = 0, results: int = 0) -> Callable[[Tensor], Tensor]:
    """Return a CuPy contender that runs `body` for each element `i`.

    They all share one kernel name, as a user's variants often do.
    """
    signature = f'extern "C" __global__ void kernel({element}* y, const {element}* x, int n)'
    kernel = cupy.RawKernel(f"{signature} {{ {EACH} {{ {body} }} }}", "kernel")

    def run(x: Tensor) -> Tensor:
        y = x.new_zeros(results) if results else torch.empty_like(x)
        count = len(x) // (4 if "4" in element else 1)
        kernel(
            (blocks or count // 256,), (256,), (np.intp(y.data_ptr()), np.intp(x.data_ptr()), np.int32(count))
        )
        return y

    return run


def normal(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a random tensor on the GPU."""
    return torch.randn(shape, dtype=dtype, device="cuda")


def pair(n: int, dtype: torch.dtype = torch.float32) -> Callable[[], tuple[Tensor, Tensor]]:
    """Return a function that makes two random square matrices."""
    return lambda: (normal(n, n, dtype=dtype), normal(n, n, dtype=dtype))


def tiled(tile: portable.Tile, a: Tensor, b: Tensor) -> Tensor:
    """Multiply two square matrices with the portable kernel, in tiles of this size."""
    out = torch.empty_like(a)
    portable.by_pointers(a, b, out, tile)
    return out


def polynomial(index: str) -> Callable[[Tensor], Tensor]:
    """Return a contender that fills an array in each thread, and sums it by this index expression."""
    fill = 'float t[64]; _Pragma("unroll") for (int j = 0; j < 64; j++) t[j] = x[i] + j; float s = 0;'
    return raw(f'{fill} _Pragma("unroll") for (int j = 0; j < 64; j++) s += t[{index}]; y[i] = s;')


def trials() -> dict[str, tuple[Any, ...]]:
    """Return the fields of each Trial, by its name."""
    vector = partial(normal, N)
    half = torch.float16
    negate = "float4 v = x[i]; y[i] = make_float4(-v.x, -v.y, -v.z, -v.w);"
    swap = "int *p = (int*)y + i % 64, a, b = *p;"
    swap += "do a = b, b = atomicCAS(p, a, __float_as_int(__int_as_float(a) + x[i])); while (a != b);"
    weights = normal(1024, 1024)
    on_host = placement.mapped(weights)

    def particles() -> Tensor:
        x = 100 * torch.rand(1 << 15, dtype=torch.float64, device="cuda")
        return plasma.as_records(x, x)

    def vector_and_its_copy() -> tuple[Tensor, Tensor]:
        x = vector()
        return x, x.clone()

    deposits = [partial(plasma.deposit, cells=100, loop=loop) for loop in (True, False)]
    exact = {"reference": lambda a, b: a.double() @ b.double()}
    loose = {"tolerance": 1e-2}
    return {
        "thrust_transform": (
            "narrow loads",
            maps.RUNGS["two items"],
            maps.fixed,
            partial(streams.arguments, "mul", "int8", 1 << 28),
            {},
        ),
        "torch_cat": (
            "narrow loads",
            joins.RUNGS["one element"],
            cat,
            lambda: ([normal(8192, 4096, dtype=half) for _ in "ab"], 1),
            {},
        ),
        "pic_sheath": ("compare-and-swap", deposits[0], deposits[1], particles, loose),
        "mi300x_gemm": ("last wave", matmuls.plain, matmul, pair(1536, half), {"flops": 2 * 1536**3}),
        "sgemm_placement": (
            "operands on the host",
            torch.mm,
            lambda a, b: a.clone() @ b.clone(),
            lambda: tuple(map(placement.mapped, pair(2048)())),
            {},
        ),
        "many launches": (
            "launch-bound",
            lambda x: torch.stack([-row for row in x]),
            torch.neg,
            partial(normal, 50, 256),
            {},
        ),
        "an item": (
            "synchronization",
            lambda x: x / x.max().item(),
            lambda x: x / x.max(),
            partial(normal, 1 << 20),
            {},
        ),
        "a round trip": ("copy", lambda x: -x.cpu().cuda(), torch.neg, partial(normal, 1 << 22), {}),
        "a clone": ("copy", lambda x: -x.clone(), torch.neg, vector, {}),
        "two passes": ("more passes", lambda x: x * x + x, lambda x: torch.addcmul(x, x, x), vector, {}),
        "eight blocks": ("too few blocks", raw(negate, "float4", 8), raw(negate, "float4"), vector, {}),
        "one tile too many": (
            "last wave",
            partial(tiled, portable.Tile(128, 256, warps=8)),
            partial(tiled, portable.Tile(128, 128)),
            pair(2176, half),
            {},
        ),
        "single floats": ("narrow loads", raw("y[i] = -x[i];"), raw(negate, "float4"), vector, {}),
        "an indexed array": (
            "spills",
            polynomial("(j + i) % 64"),
            polynomial("j"),
            partial(normal, 1 << 22),
            loose,
        ),
        "a swap loop": (
            "compare-and-swap",
            raw(swap, results=64),
            raw("atomicAdd(y + i % 64, x[i]);", results=64),
            partial(normal, 1 << 14),
            loose,
        ),
        "fp32 units": (
            "tensor cores unused",
            lambda a, b: (a.float() @ b.float()).half(),
            torch.mm,
            pair(2048, half),
            exact,
        ),
        "TF32": ("unequal precision", torch.mm, peers.tf32, pair(2048), exact | loose),
        "weights on the host": (
            "operands on the host",
            lambda x: x @ on_host,
            lambda x: x @ weights,
            partial(normal, 1024, 1024),
            {},
        ),
        "one tensor read twice": (
            "cache",
            torch.add,
            lambda a, b: a + a,
            vector_and_its_copy,
            {},
        ),
        "equal maps": (None, torch.neg, torch.neg, vector, {}),
        "equal narrow maps": (None, raw("y[i] = -x[i];"), raw("y[i] = -x[i];"), vector, {}),
        "equal products": (None, matmuls.plain, matmuls.plain, pair(1536, half), {}),
        "equal small calls": (None, torch.neg, torch.neg, partial(normal, 256), {}),
    }
