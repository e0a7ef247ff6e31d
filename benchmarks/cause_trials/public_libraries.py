"""Small versions of public slowdown reports, as torch and CuPy operators. The causes are model-labelled."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import torch
from torch.nn import functional

from cause_trials import Trial

Tensor = torch.Tensor
LOOSE = {"tolerance": 1e-2}


def normal(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a random tensor on the GPU."""
    return torch.randn(shape, dtype=dtype, device="cuda")


def fortran_ordered_fields() -> Trial:
    """Return the trial of a CuPy kernel on Fortran-ordered arrays.

    CuPy's elementwise kernels count in C order, against the grain of Fortran-ordered arrays.
    """
    kernel = cupy.ElementwiseKernel(
        "T density, T speed", "T energy", "energy = density * speed * speed / 2", "kinetic"
    )

    def as_given(density: Tensor, speed: Tensor) -> Any:
        out = cupy.empty(density.shape[::-1], cupy.float32, order="F")
        return kernel(cupy.asarray(density).T, cupy.asarray(speed).T, out).T

    def reversed_axes(density: Tensor, speed: Tensor) -> Any:
        return kernel(cupy.asarray(density), cupy.asarray(speed))

    return Trial(
        "uncoalesced access",
        as_given,
        reversed_axes,
        lambda: (normal(256, 256, 256), normal(256, 256, 256)),
        LOOSE,
        "cupy/cupy#7783",
    )


def padding_with_index_zero() -> Trial:
    """Return the trial of padding whose indices are all zero.

    Padded neighbour lists all pointed at row 0, and the backward of indexing adds repeats one by one.
    """
    atoms = 2048
    neighbours = 24
    features = 128
    slots = atoms * neighbours

    def gradient(messages: Tensor, upstream: Tensor, index: Tensor) -> Tensor:
        with torch.enable_grad():
            leaf = messages.detach().requires_grad_()
            return torch.autograd.grad(leaf[index], leaf, upstream)[0]

    def inputs() -> tuple[Tensor, ...]:
        real = torch.rand(slots, device="cuda") < 0.85
        spread = torch.randperm(slots, device="cuda")
        # Padding has no gradient, so where it points does not change the answer.
        return normal(slots, features), normal(slots, features) * real[:, None], spread * real, spread

    return Trial(
        "serialized duplicates",
        lambda messages, upstream, zeros, spread: gradient(messages, upstream, zeros),
        lambda messages, upstream, zeros, spread: gradient(messages, upstream, spread),
        inputs,
        LOOSE,
        "metatensor/metatrain#828",
    )


def tokens(count: int, vocabulary: int) -> Tensor:
    """Return token ids that are skewed as words are: the commonest is about a tenth of all."""
    return (vocabulary ** torch.rand(count, device="cuda") - 1).long().clamp(0, vocabulary - 1)


def accumulating_common_tokens() -> Trial:
    """Return the trial of accumulating by indices that repeat often.

    index_put with accumulate sorts and then walks each run of equal indices, where atomics need not.
    """

    def by_sorting(rows: Tensor, index: Tensor) -> Tensor:
        return rows.new_zeros(5000, 256).index_put_((index,), rows, accumulate=True)

    def by_atomics(rows: Tensor, index: Tensor) -> Tensor:
        return rows.new_zeros(5000, 256).index_add_(0, index, rows)

    return Trial(
        "serialized duplicates",
        by_sorting,
        by_atomics,
        lambda: (normal(65536, 256), tokens(65536, 5000)),
        LOOSE,
        "pytorch/pytorch#171381",
    )


def closeness(name: str, formula: str) -> Callable[[Tensor], Any]:
    """Return a contender that applies this formula to each distance, in a CuPy kernel of that name."""
    kernel = cupy.ElementwiseKernel("float32 d, float32 a, float32 b", "float32 q", formula, name)
    return lambda distances: kernel(cupy.asarray(distances), cupy.float32(1.577), cupy.float32(0.895))


def distances() -> Tensor:
    """Return the random input of a `closeness` contender."""
    return normal(30_000_000).abs()


def unsuffixed_literals() -> Trial:
    """Return the trial of double literals in a float kernel.

    Literals without an f turned the powers in float embedding kernels into double arithmetic.
    """
    slow = closeness("closeness", "q = 1.0 / (1.0 + a * pow(d + 1e-8, 2.0 * b))")
    fast = closeness("closeness", "q = 1.0f / (1.0f + a * powf(d + 1e-8f, 2.0f * b))")
    return Trial("fp64", slow, fast, distances, LOOSE, "NVIDIA/cuml#8538")


def a_reduction_to_one_number() -> Trial:
    """Return the trial of a long reduction that runs in one block.

    CuPy's own reduction gives each output at most one block, however long the input is.
    """
    kernel = cupy.ReductionKernel(
        "T x, T y", "T z", "(x - y) * (x - y)", "a + b", "z = a", "0", "squared_error"
    )

    def at_once(x: Tensor, y: Tensor) -> Any:
        return kernel(cupy.asarray(x), cupy.asarray(y))

    def by_rows(x: Tensor, y: Tensor) -> Any:
        return kernel(cupy.asarray(x), cupy.asarray(y), axis=1).sum()

    return Trial(
        "too few blocks",
        at_once,
        by_rows,
        lambda: (normal(1024, 8192), normal(1024, 8192)),
        {"tolerance": 1e-4},
        "cupy/cupy#6512",
    )


def grouped_heads_of_512() -> Trial:
    """Return the trial of attention with wide grouped heads.

    No fused kernel takes grouped heads this wide, so attention silently wrote out all its scores.
    """

    def grouped(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    def repeated(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = k.repeat_interleave(4, dim=1), v.repeat_interleave(4, dim=1)
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    return Trial(
        "unfused attention",
        grouped,
        repeated,
        lambda: tuple(normal(1, heads, 2048, 512, dtype=torch.float16) for heads in (8, 2, 2)),
        {"tolerance": 5e-2},
        "huggingface/transformers#46960",
    )


def gelu_by_its_formula() -> Trial:
    """Return the trial of a GELU that is not fused.

    GPT-2's activation was spelled out in tensor arithmetic, with a pass over memory for each step.
    """

    def spelled_out(x: Tensor) -> Tensor:
        inner = (x.pow(3) * 0.044715 + x) * math.sqrt(2 / math.pi)
        return (inner.tanh() + 1) * x / 2

    fused = partial(functional.gelu, approximate="tanh")
    inputs = partial(normal, 16, 512, 3072)
    return Trial("memory-bound chains", spelled_out, fused, inputs, LOOSE, "huggingface/transformers#40048")


def a_tensor_as_alpha() -> Trial:
    """Return the trial of a hidden read of a tensor's value.

    An optimizer passed a tensor as `alpha`, which torch read back to the host for every parameter.
    """

    def run(subtract: Callable[..., Tensor], weights: Tensor, gradients: Tensor) -> list[Tensor]:
        return [subtract(g, w, w.dot(g) / w.dot(w)) for w, g in zip(weights, gradients, strict=True)]

    return Trial(
        "synchronization",
        partial(run, lambda g, w, share: g.sub(w, alpha=share)),
        partial(run, lambda g, w, share: g.addcmul(w, share, value=-1)),
        lambda: (normal(16, 1 << 21), normal(16, 1 << 21)),
        LOOSE,
        "Koratahiu/Advanced_Optimizers#5",
    )


def emptying_the_cache() -> Trial:
    """Return the trial of emptying torch's cache between steps.

    A trainer emptied torch's cache at each step, so the next one asked the driver for memory again.
    """

    def step(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return functional.silu(x @ up) @ down

    def tidy_step(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        out = step(x, up, down)
        torch.cuda.empty_cache()
        return out

    def steps(run_step: Callable[..., Tensor], batches: Tensor, up: Tensor, down: Tensor) -> list[Tensor]:
        return [run_step(x, up, down) for x in batches]

    def inputs() -> tuple[Tensor, ...]:
        half = partial(normal, dtype=torch.float16)
        return half(4, 8192, 512), half(512, 4096) / 16, half(4096, 512) / 64

    slow, fast = partial(steps, tidy_step), partial(steps, step)
    return Trial("allocator churn", slow, fast, inputs, LOOSE, "huggingface/transformers#31530")


def equal_double_powers() -> Trial:
    """Return a trial of two equal kernels, which both raise floats to a power in double."""
    first = closeness("closeness", "q = 1.0 / (1.0 + a * pow(d + 1e-8, 2.0 * b))")
    second = closeness("membership", "double x = 1e-8 + d, p = pow(x, b * 2.0); q = 1.0 / (p * a + 1.0)")
    return Trial(None, first, second, distances, LOOSE)


def equal_runs_of_duplicates() -> Trial:
    """Return a trial of two equal calls of index_put.

    Both go through the sorting accumulation, with the same long runs of one index.
    """

    def in_place(rows: Tensor, index: Tensor) -> Tensor:
        return rows.new_zeros(1000, 64).index_put_((index,), rows, accumulate=True)

    def as_a_function(rows: Tensor, index: Tensor) -> Tensor:
        return torch.index_put(torch.zeros(1000, 64, device=rows.device), [index], rows, True)

    return Trial(None, in_place, as_a_function, lambda: (normal(65536, 64), tokens(65536, 1000)), LOOSE)


TRIALS = [
    fortran_ordered_fields,
    padding_with_index_zero,
    accumulating_common_tokens,
    unsuffixed_literals,
    a_reduction_to_one_number,
    grouped_heads_of_512,
    gelu_by_its_formula,
    a_tensor_as_alpha,
    emptying_the_cache,
    equal_double_powers,
    equal_runs_of_duplicates,
]
