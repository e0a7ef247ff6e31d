"""The casebook's inputs for cat.

A maker takes `new`, which gives a tensor of some sizes, and returns the inputs and the dimension.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch

K = 1 << 10
M = 1 << 20
New = Callable[..., torch.Tensor]
Maker = Callable[[New], tuple[list[torch.Tensor], int]]


def _channels_last(new: New, batch: int, channels: int) -> torch.Tensor:
    return new(batch, 7, 7, channels).permute(0, 3, 1, 2)


def columns(rows: int, widths: Sequence[int], offset: int = 0) -> Maker:
    """Return a maker of matrices side by side, each starting `offset` elements into its memory."""
    return lambda new: ([new(offset + rows * width)[offset:].view(rows, width) for width in widths], 1)


def alike(shape: Sequence[int], dim: int, count: int) -> Maker:
    """Return a maker of `count` inputs of one shape."""
    return lambda new: ([new(*shape) for _ in range(count)], dim)


HARD: dict[str, Maker] = {
    "ragged": columns(10_000, (30108, 624, 772)),
    "odd rows": columns(16 * K, (4097, 4099)),
    "odd flat": lambda new: ([new(64 * M + 1), new(64 * M + 3)], 0),
    "append column": columns(M, (127, 1)),
    "xyz": columns(16 * M, (1, 1, 1)),
    "rgb+a": columns(16 * M, (3, 1)),
    "many": columns(4 * K, 1000 * [16]),
    "uneven": lambda new: ([new(128 * M), *(new(64) for _ in range(100))], 0),
    "rotate half": lambda new: (list(reversed(new(4, 32, 4 * K, 128).chunk(2, 3))), 3),
    "channels last": lambda new: ([_channels_last(new, K, channels) for channels in [512] + 15 * [32]], 1),
    "five dims": lambda new: ([new(4, 64, 32, 64, width) for width in (64, 32)], 4),
    "offset views": lambda new: ([new(32 * M)[1:] for _ in range(2)], 0),
}
AWKWARD: dict[str, Maker] = {
    "100 single columns": columns(512 * K, 100 * [1]),
    "255 triples": columns(64 * K, 255 * [3]),
    "40 widths from 1 to 9": columns(256 * K, [1 + 7 * index % 9 for index in range(40)]),
    "rotate half, heads transposed": lambda new: (
        list(reversed(new(4, 4 * K, 32, 128).transpose(1, 2).chunk(2, 3))),
        3,
    ),
    "transposed": lambda new: ([new(4 * K, 4 * K).T for _ in range(2)], 1),
}


def _random(dtype: str, *shape: int) -> torch.Tensor:
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cuda")
    return tensor.normal_() if tensor.is_floating_point() else tensor.random_()


def arguments(maker: Maker, dtype: str) -> tuple[list[torch.Tensor], int, torch.Tensor]:
    """Return what every contender is called with. The last is the finished result, for the flat copies."""
    tensors, dim = maker(partial(_random, dtype))
    return tensors, dim, torch.cat(tensors, dim)


def without_memory(maker: Maker, dtype: str) -> tuple[list[torch.Tensor], int]:
    """Return a maker's inputs on the meta device, and its dimension."""
    return maker(partial(torch.empty, dtype=getattr(torch, dtype), device="meta"))


def result_bytes(maker: Maker, dtype: str) -> int:
    """Return the size of the result of joining a maker's inputs."""
    return sum(tensor.nbytes for tensor in without_memory(maker, dtype)[0])
