"""Seeded random concatenations, shared by the tests with and without a GPU."""

import math
import random

import torch

DTYPES = [
    torch.int8,
    torch.uint8,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.int64,
    torch.complex128,
]


def noise(count, dtype, device):
    """Return `count` elements of random bits."""
    return torch.randint(0, 256, (count * dtype.itemsize,), dtype=torch.uint8, device=device).view(dtype)


def view(rng, shape, dtype, device, kind):
    """Return a tensor of random bits with this kind of strides, in a storage that ends where it does."""
    order = list(range(len(shape)))
    if kind == "permuted":
        rng.shuffle(order)
    if kind == "channels last" and len(shape) > 2:
        order = [0, *order[2:], 1]
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(order):
        strides[axis] = step * (2 if kind == "stepped" and rng.random() < 0.3 else 1)
        gap = rng.choice([0, 0, 1, 16, 77]) if kind == "sliced" and step < 999 else 0
        step = strides[axis] * (max(shape[axis], 1) + gap)
        if kind == "expanded" and rng.random() < 0.4:
            strides[axis] = 0
    offset = rng.randrange(17) if kind in ("offset", "sliced") else 0
    extent = 0
    if math.prod(shape):
        extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if extent < 1 << 16:
        return noise(offset + extent, dtype, device).as_strided(shape, strides, offset)
    # Mostly gaps, which would take long to fill.
    memory = torch.empty(offset + extent, dtype=dtype, device=device)
    elements_in_use = memory.as_strided(
        [size if stride else 1 for size, stride in zip(shape, strides, strict=True)], strides, offset
    )
    elements_in_use.copy_(noise(elements_in_use.numel(), dtype, device).view(elements_in_use.shape))
    return memory.as_strided(shape, strides, offset)


def case(seed, device="cpu", elements=30_000):
    """Return the inputs and the dimension of a concatenation of about so many elements."""
    rng = random.Random(seed)
    dtype = rng.choice(DTYPES)
    rank = rng.choice([1, 2, 2, 2, 2, 3, 4, 4, 5, 6])
    dim = rng.choice([rank - 1, rng.randrange(rank)])
    count = rng.choice([1, 2, 2, 3, 3, 4, 7, 40, 300])
    scale = rng.choice([1, 1, 1, 2, 4, 16])
    widest = rng.choice([1, 3, 9, 40, 600] if count < 40 else [1, 3, 9])
    widths = [scale * rng.randint(1 if rng.random() > 0.05 else 0, widest) for _ in range(count)]
    widths[rng.randrange(count)] += rng.choice([0, 0, 0, scale * 700])
    longest = max(3, round((elements / max(sum(widths), 1)) ** (1 / max(rank - 1, 1))))
    shape = [rng.choice([1, *[rng.randint(1, longest)] * 3, longest]) for _ in range(rank)]
    kinds = ["dense", "dense", "offset", "sliced", "channels last", "expanded", "permuted", "stepped"]
    allowed = rng.choices(kinds, k=rng.choice([1, 1, 2]))
    tensors = [
        view(rng, [*shape[:dim], width, *shape[dim + 1 :]], dtype, device, rng.choice(allowed))
        for width in widths
    ]
    if rng.random() < 0.05:
        tensors.insert(rng.randrange(count), torch.empty(0, dtype=dtype, device=device))
    return tensors, dim - rng.choice([0, rank])


def guarded_like(want, offset):
    """Return an `out` laid out like `want` between bytes of 0xA5, and a test that those are untouched."""
    size = want.itemsize
    memory = torch.full(
        ((want.numel() + 2 * offset + 128) * size,), 0xA5, dtype=torch.uint8, device=want.device
    )
    start = offset * size
    end = (offset + want.numel()) * size
    out = memory.view(want.dtype).as_strided(want.shape, want.stride(), offset)
    return out, lambda: bool((memory[:start] == 0xA5).all() and (memory[end:] == 0xA5).all())


def same_bits(a, b):
    """Say whether two tensors have the same shape, type and bits."""

    def raw(tensor):
        return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)

    return (a.shape, a.dtype) == (b.shape, b.dtype) and (not a.numel() or torch.equal(raw(a), raw(b)))
