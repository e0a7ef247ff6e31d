"""Seeded random operands for elementwise work, shared by the tests with and without a GPU."""

import random

import cat_cases
import torch

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float32, torch.float64, torch.int8, torch.int32]
KINDS = ["dense", "dense", "offset", "sliced", "channels last", "permuted", "permuted", "stepped"]
SIZES = [1, 2, 3, 7, 8, 16, 24, 33, 49, 64, 67, 70, 128, 136, 1027]


def tensor(rng, shape, dtype, device, kind):
    """Return random values in a tensor with this kind of strides."""
    view = cat_cases.view(rng, shape, dtype, device, kind)
    return view.copy_(torch.randn(shape, device=device) * 20)


def case(seed, device="cpu", dtypes=DTYPES, most=40_000):
    """Return two operands that broadcast, of any strides."""
    rng = random.Random(seed)
    shape = []
    for _ in range(rng.choice([1, 2, 2, 2, 3, 3, 4, 5])):
        size = rng.choice([size for size in SIZES if size <= most])
        shape.insert(0, size)
        most //= size
    narrowed = [size if rng.random() < 0.6 else 1 for size in shape][rng.randrange(len(shape) + 1) :]
    first = rng.choice(dtypes)
    forms = [(shape, first), (rng.choice([shape, narrowed]), rng.choice([first, first, rng.choice(dtypes)]))]
    rng.shuffle(forms)
    return [tensor(rng, sizes, dtype, device, rng.choice(KINDS)) for sizes, dtype in forms]
