# mypy: allow-untyped-decorators
"""Small versions of public slowdown reports, as CUDA and Triton kernels. The causes are model-labelled."""

import ctypes
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import NormalDist
from typing import Any

import cupy
import numpy as np
import torch
import triton
import triton.language as tl

from cause_trials import Trial

Tensor = torch.Tensor
LOOSE = {"tolerance": 1e-2}


def normal(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a random tensor on the GPU."""
    return torch.randn(shape, dtype=dtype, device="cuda")


def launch(kernel: Any, grid: tuple[int, ...], block: tuple[int, ...], *values: Any, shared: int = 0) -> None:
    """Launch a CuPy kernel.

    Tensors go as pointers, Python's integers as int, and NumPy's scalars as they are.
    """
    arguments: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            arguments.append(np.intp(value.data_ptr()))
        elif type(value) is int:
            arguments.append(np.int32(value))
        else:
            arguments.append(value)
    kernel(grid, block, tuple(arguments), shared_mem=shared)


def build(source: str) -> ctypes.CDLL:
    """Compile the source into a shared library with nvcc, and load it."""
    # The folder outlives the call, since a library in use normally has its file.
    folder = Path(tempfile.mkdtemp(prefix="cause_trial_"))
    (folder / "trial.cu").write_text(source)
    nvcc = shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    flags = ["-O3", "-arch=native", "-shared", "-Xcompiler", "-fPIC"]
    subprocess.run([nvcc, *flags, "trial.cu", "-o", "libtrial.so"], cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "libtrial.so"))


def call(function: Callable[..., int], *values: Tensor | int) -> None:
    """Call a launcher of such a library, with tensors as pointers, and raise if it reports an error."""
    arguments = [
        ctypes.c_void_p(value.data_ptr()) if isinstance(value, Tensor) else value for value in values
    ]
    if error := function(*arguments):
        raise RuntimeError(f"The launch failed with CUDA error {error}.")


BLEND = """
extern "C" __global__ void blend(float* __restrict__ out, const float* __restrict__ a,
                                 const float* __restrict__ b, int height, int width) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    int row = SWAPPED ? y : x, column = SWAPPED ? x : y;
    if (row >= height || column >= width) return;
    size_t at = (size_t)column * height + row;
    out[at] = 0.25f * a[at] + 0.75f * b[at];
}
"""


def swapped_grid_axes() -> Trial:
    """Return the trial of a grid whose axes are swapped.

    A launcher gave a wide column-major array's long side to x, so each warp walked across columns.
    """

    def contender(swapped: bool) -> Callable[..., Tensor]:
        kernel = cupy.RawKernel(f"#define SWAPPED {int(swapped)}{BLEND}", "blend")

        def run(a: Tensor, b: Tensor) -> Tensor:
            width, height = a.shape
            out = torch.empty_like(a)
            x, y = (width, height) if swapped else (height, width)
            launch(kernel, (triton.cdiv(x, 32), triton.cdiv(y, 8)), (32, 8), out, a, b, height, width)
            return out

        return run

    return Trial(
        "uncoalesced access",
        contender(True),
        contender(False),
        lambda: (normal(9000, 2000), normal(9000, 2000)),
        LOOSE,
        "JuliaGPU/JACC.jl#401",
    )


SCORES = """
#include <cuda_fp16.h>
constexpr int HEAD = 128, TILE = 64;
struct __align__(16) Eight { __half2 pair[4]; };

template <int PAD>
__global__ void scores(float* __restrict__ out, const Eight* __restrict__ q, const Eight* __restrict__ k,
                       int length) {
    constexpr int CHUNKS = HEAD / 8;
    __shared__ Eight queries[TILE][CHUNKS + PAD], keys[TILE][CHUNKS + PAD];
    int top = blockIdx.y * TILE, left = blockIdx.x * TILE;
    for (int i = threadIdx.y * blockDim.x + threadIdx.x; i < TILE * CHUNKS; i += blockDim.x * blockDim.y) {
        int row = i / CHUNKS, chunk = i % CHUNKS;
        ((uint4*)queries[row])[chunk] = ((const uint4*)q)[min(top + row, length - 1) * CHUNKS + chunk];
        ((uint4*)keys[row])[chunk] = ((const uint4*)k)[min(left + row, length - 1) * CHUNKS + chunk];
    }
    __syncthreads();
    for (int r = threadIdx.y; r < TILE && top + r < length; r += blockDim.y)
        for (int c = threadIdx.x; c < TILE && left + c < length; c += blockDim.x) {
            float sum = 0.0f;
            #pragma unroll 4
            for (int chunk = 0; chunk < CHUNKS; chunk++) {
                uint4 mine = ((const uint4*)queries[r])[chunk], theirs = ((const uint4*)keys[c])[chunk];
                const __half2 *a = (const __half2*)&mine, *b = (const __half2*)&theirs;
                __half2 part = __hmul2(a[0], b[0]);
                for (int j = 1; j < 4; j++) part = __hfma2(a[j], b[j], part);
                sum += __low2float(part) + __high2float(part);
            }
            out[(size_t)(top + r) * length + left + c] = sum * rsqrtf(HEAD);
        }
}
"""


def head_sized_rows() -> Trial:
    """Return the trial of shared rows that are one head long.

    An attention kernel's shared rows were one head long, so all began in the same bank until padded.
    """
    module = cupy.RawModule(code=SCORES, options=("-std=c++17",), name_expressions=["scores<0>", "scores<1>"])

    def run(kernel: Any, q: Tensor, k: Tensor) -> Tensor:
        out = q.new_empty(len(q), len(q), dtype=torch.float32)
        tiles = triton.cdiv(len(q), 64)
        launch(kernel, (tiles, tiles), (32, 8), out, q, k, len(q))
        return out

    return Trial(
        "bank conflicts",
        partial(run, module.get_function("scores<0>")),
        partial(run, module.get_function("scores<1>")),
        lambda: (normal(3000, 128, dtype=torch.float16), normal(3000, 128, dtype=torch.float16)),
        LOOSE,
        "kekzl/imp#484",
    )


ELEMENTS = """
template <int POINTS, int PITCH>
__global__ void slopes(double* __restrict__ out, const double* __restrict__ field,
                       const double* __restrict__ derivative) {
    __shared__ double d[POINTS * PITCH], u[POINTS * POINTS];
    const int i = threadIdx.x, j = threadIdx.y;
    const size_t at = ((size_t)blockIdx.x * POINTS + j) * POINTS + i;
    d[j * PITCH + i] = derivative[j * POINTS + i];
    u[j * POINTS + i] = field[at];
    __syncthreads();
    double along = 0, across = 0;
    #pragma unroll
    for (int l = 0; l < POINTS; l++) {
        along += d[i * PITCH + l] * u[j * POINTS + l];
        across += d[j * PITCH + l] * u[l * POINTS + i];
    }
    out[at] = along + across;
}

extern "C" int differentiate(double* out, const double* field, const double* derivative, int count, int pad) {
    if (pad) slopes<16, 18><<<count, dim3(16, 16)>>>(out, field, derivative);
    else slopes<16, 16><<<count, dim3(16, 16)>>>(out, field, derivative);
    return cudaGetLastError();
}
"""


def power_of_two_elements() -> Trial:
    """Return the trial of shared rows whose length is a power of two.

    A spectral element kernel dipped where its order was a power of two, until shared rows were padded.
    """
    library = build(ELEMENTS)

    def run(pad: int, field: Tensor, derivative: Tensor) -> Tensor:
        out = torch.empty_like(field)
        call(library.differentiate, out, field, derivative, len(field), pad)
        return out

    return Trial(
        "bank conflicts",
        partial(run, 0),
        partial(run, 1),
        lambda: (normal(40000, 16, 16, dtype=torch.float64), normal(16, 16, dtype=torch.float64)),
        LOOSE,
        "ExtremeFLOW/neko#550",
    )


TRACTS = """
extern "C" __global__ void tract_totals(float* totals, const float* __restrict__ starts,
                                        const float* __restrict__ ends, int pairs) {
    int site = blockIdx.y, pair = blockIdx.x * blockDim.x + threadIdx.x;
    float length = 0.0f;
    if (pair < pairs) length = fabsf(ends[site * pairs + pair] - starts[site * pairs + pair]);
#if BY_WARP
    for (int step = 16; step; step >>= 1) length += __shfl_down_sync(0xffffffffu, length, step);
    if (threadIdx.x % 32 == 0) atomicAdd(&totals[site], length);
#else
    if (pair < pairs) atomicAdd(&totals[site], length);
#endif
}
"""


def an_atomic_for_each_pair() -> Trial:
    """Return the trial of an atomic addition for each thread.

    Every pair of haplotypes added to its site's total by itself; summing a warp first halved the time.
    """

    def contender(by_warp: bool) -> Callable[..., Tensor]:
        kernel = cupy.RawKernel(f"#define BY_WARP {int(by_warp)}{TRACTS}", "tract_totals")

        def run(starts: Tensor, ends: Tensor) -> Tensor:
            sites, pairs = starts.shape
            totals = starts.new_zeros(len(starts))
            launch(kernel, (triton.cdiv(pairs, 256), sites), (256,), totals, starts, ends, pairs)
            return totals

        return run

    return Trial(
        "contended atomics",
        contender(False),
        contender(True),
        lambda: (normal(240, 19900), normal(240, 19900)),
        LOOSE,
        "kr-colab/pg_gpu#45",
    )


@triton.jit
def camera_gradient(
    out: tl.tensor, points: tl.tensor, slopes: tl.tensor, n: tl.tensor, BLOCK: tl.constexpr, SUM: tl.constexpr
) -> None:
    """Add each point's part of a 4 x 4 gradient to `out`. With SUM, a block sums its parts first."""
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    cells = tl.arange(0, 16)[None, :]
    inside = rows < n
    point = tl.load(points + rows * 4 + cells % 4, mask=inside, other=0.0)
    slope = tl.load(slopes + rows * 4 + cells // 4, mask=inside, other=0.0)
    if SUM:
        tl.atomic_add(out + cells, tl.sum(point * slope, axis=0, keep_dims=True), sem="relaxed")
    else:
        tl.atomic_add(tl.broadcast_to(out + cells, (BLOCK, 16)), point * slope, mask=inside, sem="relaxed")


def one_camera_for_all_points() -> Trial:
    """Return the trial of atomic additions into one small matrix.

    All the Gaussians added straight into a camera matrix's gradient, until blocks reduced beforehand.
    """

    def run(reduce: bool, points: Tensor, slopes: Tensor) -> Tensor:
        out = points.new_zeros(4, 4)
        n = len(points)
        camera_gradient[(triton.cdiv(n, 128),)](out, points, slopes, n, BLOCK=128, SUM=reduce)
        return out

    return Trial(
        "contended atomics",
        partial(run, False),
        partial(run, True),
        lambda: (normal(1_000_000, 4), normal(1_000_000, 4)),
        LOOSE,
        "openvdb/fvdb-core#697",
    )


KEYED = """
constexpr int KEYS = 8, ROWS = 128;

template <bool TYPED>
__global__ void sums_by_key(float* __restrict__ parts, const float* __restrict__ x,
                            const int* __restrict__ keys, int rows, int columns) {
    int column = blockIdx.x * blockDim.x + threadIdx.x;
    if (column >= columns) return;
    float sums[KEYS] = {};
    int first = blockIdx.y * ROWS, last = min(rows, first + ROWS);
    #pragma unroll 8
    for (int row = first; row < last; row++) {
        float value = x[(size_t)row * columns + column];
        int key = keys[row];
        #pragma unroll
        for (int k = 0; k < KEYS; k++) {
            if (TYPED) sums[k] += key == k ? value : 0.0f;
            else sums[k] += key == k ? value : 0.0;
        }
    }
    for (int k = 0; k < KEYS; k++) parts[((size_t)blockIdx.y * KEYS + k) * columns + column] = sums[k];
}

extern "C" int reduce(float* parts, const float* x, const int* keys, int rows, int columns, int typed) {
    dim3 grid((columns + 255) / 256, (rows + ROWS - 1) / ROWS);
    if (typed) sums_by_key<true><<<grid, 256>>>(parts, x, keys, rows, columns);
    else sums_by_key<false><<<grid, 256>>>(parts, x, keys, rows, columns);
    return cudaGetLastError();
}
"""


def an_untyped_zero() -> Trial:
    """Return the trial of a double zero in a float kernel.

    A bare 0.0 in one arm of a conditional made a float reduction by key add and convert in double.
    """
    library = build(KEYED)

    def run(typed: int, x: Tensor, keys: Tensor) -> Tensor:
        rows, columns = x.shape
        parts = x.new_empty(triton.cdiv(rows, 128), 8, columns)
        call(library.reduce, parts, x, keys, rows, columns, typed)
        return parts.sum(0)

    return Trial(
        "fp64",
        partial(run, 0),
        partial(run, 1),
        lambda: (normal(100_000, 512), torch.randint(8, (100_000,), dtype=torch.int32, device="cuda")),
        LOOSE,
        "NVIDIA/raft#3133",
    )


DEQUANTIZE = """
#include <cuda_fp16.h>

struct Plain {
    size_t by;
    __device__ int divide(int n, int& rest) const { rest = n % by; return n / by; }
};

struct Prepared {
    unsigned by, multiplier, shift, unused;
    __device__ int divide(int n, int& rest) const {
        int quotient = (__umulhi(n, multiplier) + n) >> shift;
        rest = n - quotient * by;
        return quotient;
    }
};

template <typename Divisor>
__global__ void dequantize(__half* __restrict__ out, const signed char* __restrict__ codes,
                           const __half* __restrict__ scales, Divisor plane, Divisor width, Divisor group,
                           int groups, int n) {
    int first = blockIdx.x * blockDim.x * 4 + threadIdx.x;
    float values[4];
    #pragma unroll
    for (int j = 0; j < 4; j++) {
        int i = min(first + j * (int)blockDim.x, n - 1), within, column, ignored;
        int matrix = plane.divide(i, within), row = width.divide(within, column);
        int scale = (matrix * groups + group.divide(row, ignored)) * (int)width.by + column;
        values[j] = codes[i] * __half2float(scales[scale]);
    }
    #pragma unroll
    for (int j = 0; j < 4; j++)
        if (int i = first + j * blockDim.x; i < n) out[i] = __float2half(values[j]);
}
"""


def prepared(divisor: int) -> Any:
    """Return the bytes of a Prepared for this divisor, which is exact for dividends below 2**31."""
    shift = (divisor - 1).bit_length()
    multiplier = (((1 << shift) - divisor) << 32) // divisor + 1
    fields = np.dtype([(name, np.uint32) for name in ("by", "multiplier", "shift", "unused")])
    return np.array([(divisor, multiplier, shift, 0)], fields)


def finding_the_scale() -> Trial:
    """Return the trial of divisions by numbers known only at run time.

    Dequantizing found each element's scale by dividing at run time, where prepared multipliers do.
    """
    names = ["dequantize<Plain>", "dequantize<Prepared>"]
    module = cupy.RawModule(code=DEQUANTIZE, options=("-std=c++17",), name_expressions=names)
    matrices = 12
    rows = 1920
    columns = 1536
    group = 48

    def contender(name: str, divisor: Callable[[int], Any]) -> Callable[..., Tensor]:
        kernel = module.get_function(name)
        divisors = [divisor(by) for by in (rows * columns, columns, group)]

        def run(codes: Tensor, scales: Tensor) -> Tensor:
            out = torch.empty_like(codes, dtype=torch.float16)
            n = codes.numel()
            launch(kernel, (triton.cdiv(n, 1024),), (256,), out, codes, scales, *divisors, rows // group, n)
            return out

        return run

    def inputs() -> tuple[Tensor, Tensor]:
        codes = torch.randint(-127, 128, (matrices, rows, columns), dtype=torch.int8, device="cuda")
        return codes, normal(matrices, rows // group, columns, dtype=torch.float16)

    slow, fast = contender(names[0], np.uint64), contender(names[1], prepared)
    return Trial("integer division", slow, fast, inputs, LOOSE, "microsoft/onnxruntime#32113")


POOL = """
#include <cuda_fp16.h>

extern "C" __global__ void pool(__half* __restrict__ out, const __half* __restrict__ x, Index count,
                                Index channels, Index height, Index width, Index batch_stride,
                                Index channel_stride) {
    Index step = (Index)gridDim.x * blockDim.x;
    for (Index i = (Index)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += step) {
        Index w = i % width, h = i / width % height;
        Index c = i / (width * height) % channels, n = i / (width * height * channels);
        const __half* top = x + (n * batch_stride + c * channel_stride + 4 * h * width + 2 * w);
        __half2 most = __hmax2(*(const __half2*)top, *(const __half2*)(top + 2 * width));
        out[i] = __hmax(__low2half(most), __high2half(most));
    }
}
"""


def wide_pooling_indices() -> Trial:
    """Return the trial of divisions of a 64-bit index.

    Pooling spent its time on 64-bit quotients and remainders of an index that fits in 32 bits.
    """

    def contender(index: str, scalar: Callable[[int], Any]) -> Callable[..., Tensor]:
        kernel = cupy.RawKernel(f"typedef {index} Index;{POOL}", "pool")

        def run(x: Tensor) -> Tensor:
            out = x.new_empty(*x.shape[:2], x.shape[2] // 2, x.shape[3] // 2)
            sizes = map(scalar, (out.numel(), *out.shape[1:], *x.stride()[:2]))
            launch(kernel, (4096,), (256,), out, x, *sizes)
            return out

        return run

    return Trial(
        "integer division",
        contender("long long", np.int64),
        contender("int", np.int32),
        partial(normal, 96, 80, 112, 112, dtype=torch.float16),
        LOOSE,
        "Oneflow-Inc/oneflow#7412",
    )


NIBBLES = """
extern "C" __global__ void expand(uint4* __restrict__ out, const unsigned* __restrict__ packed,
                                  const float* __restrict__ scales, int words) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= words) return;
    unsigned word = packed[i];
    float scale = scales[i / 8];
    __align__(16) __half values[8];
    #pragma unroll
    for (int j = 0; j < 8; j++) values[j] = __float2half(scale * LEVEL(word >> 4 * j & 15));
    out[i] = *(uint4*)values;
}
"""


def decision_tree(levels: Sequence[str]) -> str:
    """Return CUDA source that picks one of the levels by nested tests of the bits of `code`."""
    bit = len(levels) // 2
    if not bit:
        return f"return {levels[0]};"
    return f"if (code & {bit}) {{ {decision_tree(levels[bit:])} }} else {{ {decision_tree(levels[:bit])} }}"


def a_tree_of_branches() -> Trial:
    """Return the trial of decoding by branches, against a table.

    Four-bit weights were decoded by nested ifs on their bits, and a table in their place was faster.
    """
    levels = [f"{NormalDist().inv_cdf((code + 0.5) / 16):.6f}f" for code in range(16)]
    tree = f"""
        __device__ float level(unsigned char code) {{ {decision_tree(levels)} }}
        #define LEVEL(code) level(code)"""
    table = f"""
        __device__ const float levels[16] = {{{", ".join(levels)}}};
        #define LEVEL(code) levels[code]"""

    def contender(decoder: str) -> Callable[..., Tensor]:
        kernel = cupy.RawKernel(f"#include <cuda_fp16.h>{decoder}{NIBBLES}", "expand")

        def run(packed: Tensor, scales: Tensor) -> Tensor:
            out = packed.new_empty(2 * len(packed), dtype=torch.float16)
            words = len(packed) // 4
            launch(kernel, (triton.cdiv(words, 256),), (256,), out, packed, scales, words)
            return out

        return run

    def inputs() -> tuple[Tensor, Tensor]:
        weights = 4096 * 14336
        return torch.randint(256, (weights // 2,), dtype=torch.uint8, device="cuda"), normal(weights // 64)

    source = "bitsandbytes-foundation/bitsandbytes#1746"
    return Trial("divergence", contender(tree), contender(table), inputs, LOOSE, source)


TRACKS = """
extern "C" __global__ void propagate(float4* __restrict__ out, const float4* __restrict__ seeds,
                                     const int* __restrict__ steps, const int* __restrict__ order, int n) {
    int slot = blockIdx.x * blockDim.x + threadIdx.x;
    if (slot >= n) return;
    int track = order[slot];
    float4 s = seeds[track];
    for (int left = steps[track]; left > 0; left--) {
        float bend = 0.02f * rsqrtf(1.0f + s.x * s.x + s.y * s.y);
        float px = s.z - bend * s.w, py = s.w + bend * s.z;
        float dt = 0.01f * rsqrtf(0.02f + px * px + py * py);
        s = make_float4(s.x + dt * px, s.y + dt * py, 0.999f * px, 0.999f * py);
    }
    out[track] = s;
}
"""


def tracks_of_mixed_lengths() -> Trial:
    """Return the trial of loops of very different lengths in one warp.

    Short tracks idled beside long ones in a warp, until threads took tracks in order of length.
    """
    kernel = cupy.RawKernel(TRACKS, "propagate")
    n = 600_000

    def run(seeds: Tensor, steps: Tensor, order: Tensor) -> Tensor:
        out = torch.empty_like(seeds)
        launch(kernel, (triton.cdiv(n, 128),), (128,), out, seeds, steps, order, n)
        return out

    def inputs() -> tuple[Tensor, ...]:
        steps = torch.empty(n, device="cuda").exponential_(1 / 200).clamp(1, 1200).int()
        unsorted = torch.arange(n, dtype=torch.int32, device="cuda")
        return normal(n, 4), steps, unsorted, steps.argsort(descending=True).int()

    return Trial(
        "divergence",
        lambda seeds, steps, unsorted, by_length: run(seeds, steps, unsorted),
        lambda seeds, steps, unsorted, by_length: run(seeds, steps, by_length),
        inputs,
        LOOSE,
        "acts-project/traccc#689",
    )


SELECT = """
extern "C" __global__ void top_scores(float* __restrict__ best, const float* __restrict__ scores, int length,
                                      int wanted, int capacity, float cut) {
    extern __shared__ float candidates[];
    __shared__ int found;
    if (threadIdx.x == 0) found = 0;
    __syncthreads();
    const float* row = scores + (size_t)blockIdx.x * length;
    for (int i = threadIdx.x; i < length; i += blockDim.x) {
        float score = row[i];
        if (score > cut) {
            int slot = atomicAdd(&found, 1);
            if (slot < capacity) candidates[slot] = score;
        }
    }
    __syncthreads();
    int count = min(found, capacity);
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
        float mine = candidates[i];
        int rank = 0;
        for (int j = 0; j < count; j++) rank += candidates[j] > mine || (candidates[j] == mine && j < i);
        if (rank < wanted) best[blockIdx.x * wanted + rank] = mine;
    }
}
"""


def a_generous_buffer() -> Trial:
    """Return the trial of a kernel that asks for too much shared memory.

    A top-k kernel asked for 128 KB of shared memory, which left room for one block an SM; 32 KB did.
    """

    def contender(size: int) -> Callable[..., Tensor]:
        kernel = cupy.RawKernel(SELECT, "top_scores")
        kernel.max_dynamic_shared_size_bytes = 128 << 10  # for both, which may share one loaded function

        def run(scores: Tensor) -> Tensor:
            rows, length = scores.shape
            best = scores.new_zeros(len(scores), 32)
            launch(kernel, (rows,), (512,), best, scores, length, 32, size // 4, np.float32(2.6), shared=size)
            return best

        return run

    slow, fast = contender(128 << 10), contender(32 << 10)
    return Trial("low occupancy", slow, fast, partial(normal, 3072, 16384), LOOSE, "sgl-project/sglang#17747")


RESTRAINTS = """
extern "C" __global__ void restrain(float* __restrict__ energies, const float4* __restrict__ atoms,
                                    const int2* __restrict__ pairs, int n) {
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
        int2 pair = pairs[i];
        float4 a = atoms[pair.x], b = atoms[pair.y];
        float dx = a.x - b.x, dy = a.y - b.y, dz = a.z - b.z;
        float stretch = fmaxf(sqrtf(dx * dx + dy * dy + dz * dz) - 1.5f, 0.0f);
        energies[i] = 0.5f * a.w * b.w * stretch * stretch;
    }
}
"""


def six_warps_an_sm() -> Trial:
    """Return the trial of a grid with too few warps for each SM.

    A fixed six blocks for each SM held down the occupancy of a kernel whose blocks are one warp.
    """
    kernel = cupy.RawKernel(RESTRAINTS, "restrain")
    n = 6_000_000
    sms = torch.cuda.get_device_properties(0).multi_processor_count

    def run(blocks: int, atoms: Tensor, pairs: Tensor) -> Tensor:
        energies = atoms.new_empty(n)
        launch(kernel, (blocks * sms,), (32,), energies, atoms, pairs, n)
        return energies

    def inputs() -> tuple[Tensor, Tensor]:
        # Restraints join atoms that lie close together in the chain.
        near = torch.arange(n, device="cuda")[:, None] // 16 + torch.randint(8, (n, 2), device="cuda")
        return normal(n // 16 + 8, 4), near.int()

    return Trial("low occupancy", partial(run, 6), partial(run, 32), inputs, LOOSE, "openmm/openmm#686")


@triton.jit
def matmul(
    c: tl.tensor, a: tl.tensor, b: tl.tensor, n: tl.tensor, k: tl.tensor, b_k: tl.tensor, b_n: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SUM: tl.constexpr,
) -> None:  # fmt: skip
    """Write the matmul of `a` and `b` to `c`. Every size must be a multiple of its tile."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    left = a + rows * k + tl.arange(0, DEPTH)[None, :]
    right = b + tl.arange(0, DEPTH)[:, None] * b_k + columns * b_n
    sums = tl.zeros((ROWS, COLUMNS), SUM)
    for _ in range(0, k, DEPTH):
        sums = tl.dot(tl.load(left), tl.load(right), sums, out_dtype=SUM)
        left += DEPTH
        right += DEPTH * b_k
    tl.store(c + rows * n + columns, sums.to(c.dtype.element_ty))


def fp8_weights_by_rows() -> Trial:
    """Return the trial of an fp8 matmul whose second operand lies by rows.

    Hopper's fp8 instruction wants its second operand by columns, so transposing that beforehand pays.
    """

    def run(a: Tensor, b: Tensor) -> Tensor:
        m, k = a.shape
        n = b.shape[1]
        c = a.new_empty(m, n, dtype=torch.float16)
        tile = {"ROWS": 128, "COLUMNS": 128, "DEPTH": 128, "SUM": tl.float32}
        matmul[(m // 128, n // 128)](c, a, b, n, k, *b.stride(), **tile, num_warps=8, num_stages=3)
        return c

    def inputs() -> tuple[Tensor, ...]:
        a, b = normal(4096, 4096), normal(4096, 4096)
        return tuple(x.to(torch.float8_e4m3fn) for x in (a, b, b.T.contiguous()))

    return Trial(
        "rearranged operands",
        lambda a, b, transposed: run(a, b),
        lambda a, b, transposed: run(a, transposed.T),
        inputs,
        {"tolerance": 5e-2},
        "triton-lang/triton#4405",
    )


def int8_weights_by_rows() -> Trial:
    """Return the trial of an int8 matmul whose second operand lies by rows.

    It ran slower than fp16, as that operand had to be laid out anew.
    """

    def run(a: Tensor, b: Tensor) -> Tensor:
        m, k = a.shape
        n = b.shape[1]
        c = a.new_empty(m, n, dtype=torch.int32)
        tile = {"ROWS": 128, "COLUMNS": 128, "DEPTH": 64, "SUM": tl.int32}
        matmul[(m // 128, n // 128)](c, a, b, n, k, *b.stride(), **tile, num_warps=4, num_stages=4)
        return c

    def inputs() -> tuple[Tensor, ...]:
        draw = partial(torch.randint, -127, 128, dtype=torch.int8, device="cuda")
        a, b = draw((6144, 5120)), draw((5120, 2048))
        return a, b, b.T.contiguous()

    return Trial(
        "rearranged operands",
        lambda a, b, transposed: run(a, b),
        lambda a, b, transposed: run(a, transposed.T),
        inputs,
        source="triton-lang/triton#1793",
    )


@triton.jit
def project(
    out: tl.tensor, x: tl.tensor, weights: tl.tensor, n: tl.tensor, units: tl.tensor, UNIT: tl.constexpr
) -> None:
    """Write the matmul of `x` and the transposed `weights` to `out`.

    Rows are `units * UNIT` long. The output's sides must be multiples of 128.
    """
    k = units * UNIT
    rows = tl.program_id(0) * 128 + tl.arange(0, 128)[:, None]
    columns = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    sums = tl.zeros((128, 128), tl.float32)
    for step in range(tl.cdiv(k, 32)):
        depth = step * 32 + tl.arange(0, 32)
        left = tl.load(x + rows * k + depth[None, :], mask=depth[None, :] < k, other=0.0)
        right = tl.load(weights + columns * k + depth[:, None], mask=depth[:, None] < k, other=0.0)
        sums = tl.dot(left, right, sums)
    tl.store(out + rows * n + columns, sums.to(tl.float16))


def heads_of_72() -> Trial:
    """Return the trial of a stride whose alignment the compiler does not know.

    Triton learns nothing from a stride that divides by 8 but not by 16, and loads halves one by one.
    """

    def run(unit: int, x: Tensor, weights: Tensor) -> Tensor:
        m, k = x.shape
        n = len(weights)
        out = x.new_empty(m, n)
        project[(m // 128, n // 128)](out, x, weights, n, k // unit, UNIT=unit, num_warps=8)
        return out

    return Trial(
        "lost alignment",
        partial(run, 1),
        partial(run, 8),
        lambda: (normal(8192, 15 * 72, dtype=torch.float16), normal(4096, 15 * 72, dtype=torch.float16)),
        LOOSE,
        "triton-lang/triton#10389",
    )


ROW_BY_INDEX = """
extern "C" __global__ void row_energy(float* out, const float* x, int rows, int columns) {
    int row = blockIdx.x * blockDim.x + threadIdx.x;
    if (row < rows) {
        float sum = 0.0f;
        #pragma unroll 4
        for (int j = 0; j < columns; j++) sum += x[(size_t)row * columns + j] * x[(size_t)row * columns + j];
        out[row] = sum;
    }
}
"""
ROW_BY_POINTER = """
extern "C" __global__ void squared_norms(float* norms, const float* vectors, int count, int size) {
    const int mine = threadIdx.x + blockDim.x * blockIdx.x;
    if (mine >= count) return;
    const float* next = vectors + (size_t)size * mine;
    float total = 0.0f;
    #pragma unroll 4
    for (int done = 0; done < size; ++done, ++next) total = fmaf(*next, *next, total);
    norms[mine] = total;
}
"""


def equal_threads_for_rows() -> Trial:
    """Return a trial of two equal kernels that sum the squares in each row.

    Both give a whole row to one thread, so neither is coalesced.
    """

    def run(kernel: Any, x: Tensor) -> Tensor:
        out = x.new_empty(len(x))
        launch(kernel, (triton.cdiv(len(x), 128),), (128,), out, x, *x.shape)
        return out

    first, second = (
        cupy.RawKernel(ROW_BY_INDEX, "row_energy"),
        cupy.RawKernel(ROW_BY_POINTER, "squared_norms"),
    )
    return Trial(None, partial(run, first), partial(run, second), partial(normal, 400_000, 96), LOOSE)


SQUARE_TILE = """
extern "C" __global__ void transpose(float* __restrict__ out, const float* __restrict__ x, int n) {
    __shared__ float tile[32][32];
    int left = blockIdx.x * 32, top = blockIdx.y * 32;
    for (int j = 0; j < 32; j += 8)
        tile[threadIdx.y + j][threadIdx.x] = x[(top + threadIdx.y + j) * n + left + threadIdx.x];
    __syncthreads();
    for (int j = 0; j < 32; j += 8)
        out[(left + threadIdx.y + j) * n + top + threadIdx.x] = tile[threadIdx.x][threadIdx.y + j];
}
"""
FLAT_TILE = """
extern "C" __global__ void flip(float* __restrict__ to, const float* __restrict__ from, int side) {
    __shared__ float staged[1024];
    const unsigned lane = threadIdx.x, bx = blockIdx.x << 5, by = blockIdx.y << 5;
    #pragma unroll
    for (int pass = 0; pass < 4; pass++) {
        unsigned line = 8 * pass + threadIdx.y;
        staged[32 * line + lane] = from[side * (by + line) + bx + lane];
    }
    __syncthreads();
    #pragma unroll
    for (int pass = 0; pass < 4; pass++) {
        unsigned line = 8 * pass + threadIdx.y;
        to[side * (bx + line) + by + lane] = staged[32 * lane + line];
    }
}
"""


def equal_unpadded_tiles() -> Trial:
    """Return a trial of two equal kernels with bank conflicts.

    Both transpose through a tile whose columns lie in one bank.
    """

    def run(kernel: Any, x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        launch(kernel, (len(x) // 32, len(x) // 32), (32, 8), out, x, len(x))
        return out

    first, second = cupy.RawKernel(SQUARE_TILE, "transpose"), cupy.RawKernel(FLAT_TILE, "flip")
    return Trial(None, partial(run, first), partial(run, second), partial(normal, 5120, 5120))


@triton.jit
def gate_by_sigmoid(out: tl.tensor, gates: tl.tensor, values: tl.tensor, n: tl.tensor) -> None:
    """Write SiLU of the gates times the values, by `tl.sigmoid`."""
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    gate, value = tl.load(gates + at, mask=at < n), tl.load(values + at, mask=at < n)
    tl.store(out + at, gate * tl.sigmoid(gate) * value, mask=at < n)


@triton.jit
def gate_by_quotient(out: tl.tensor, gates: tl.tensor, values: tl.tensor, n: tl.tensor) -> None:
    """Write SiLU of the gates times the values, by a division."""
    start = tl.program_id(0) * 1024
    lanes = tl.arange(0, 1024)
    inside = lanes < n - start
    gate, value = tl.load(gates + start + lanes, mask=inside), tl.load(values + start + lanes, mask=inside)
    tl.store(out + start + lanes, gate * value / (1 + tl.exp(-gate)), mask=inside)


def equal_gates() -> Trial:
    """Return a trial of two spellings of a gated activation, both at the memory's speed."""

    def run(kernel: Any, gates: Tensor, values: Tensor) -> Tensor:
        out = torch.empty_like(gates)
        kernel[(triton.cdiv(len(gates), 1024),)](out, gates, values, len(gates))
        return out

    first, second = partial(run, gate_by_sigmoid), partial(run, gate_by_quotient)
    return Trial(None, first, second, lambda: (normal(24_000_000), normal(24_000_000)), LOOSE)


TRIALS = [
    swapped_grid_axes,
    head_sized_rows,
    power_of_two_elements,
    an_atomic_for_each_pair,
    one_camera_for_all_points,
    an_untyped_zero,
    finding_the_scale,
    wide_pooling_indices,
    a_tree_of_branches,
    tracks_of_mixed_lengths,
    a_generous_buffer,
    six_warps_an_sm,
    fp8_weights_by_rows,
    int8_weights_by_rows,
    heads_of_72,
    equal_threads_for_rows,
    equal_unpadded_tiles,
    equal_gates,
]
