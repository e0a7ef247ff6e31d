"""Choose tiles for the Triton matmuls and launch them. These run on either vendor's cards."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

MAX_STAGES = 5
LEAST_STAGES = 3  # that a tile must leave room for, on NVIDIA
AMD_STAGES = 2
LONGEST_SIDE = 256  # of any tile


class Tile(NamedTuple):
    """The part of the result that one Triton program computes, and how it goes about it."""

    rows: int
    columns: int
    extra: int = 0  # columns in a second accumulator
    warps: int = 4
    depth: int = 64
    band: int = 8

    @property
    def width(self) -> int:
        """The columns of both accumulators together."""
        return self.columns + self.extra

    def covering(self, m: int, n: int) -> int:
        """Return how many tiles cover a result of m by n."""
        return -(-m // self.rows) * -(-n // self.width)

    def constants(self) -> dict[str, int]:
        """Return the tile as the kernels' constant arguments."""
        names = ("rows", "columns", "extra", "depth", "band")
        return {name.upper(): getattr(self, name) for name in names}

    def stages(self, shared_bytes: int, itemsize: int = 2) -> int:
        """Return how many steps' operands can be in flight in so much shared memory."""
        return min(MAX_STAGES, shared_bytes // (itemsize * self.depth * (self.rows + self.width)))


POWERS_OF_TWO = (Tile(64, 32), Tile(64, 64), Tile(64, 128), Tile(128, 128), Tile(128, 256, warps=8))
IN_BETWEEN = (Tile(64, 128, 64), Tile(128, 128, 32), Tile(128, 128, 64, warps=8))
EDGE_COST = 48  # a tile's loads cost as much as this many more rows and columns of arithmetic
EXTRA_COST = 1.15  # two narrow matmuls are slower than one wide one


def best_tile(m: int, n: int, units: int, tiles: Sequence[Tile]) -> Tile:
    """Return the tile whose waves over `units` compute units cost least."""

    def cost(tile: Tile) -> float:
        per_wave = (tile.rows + EDGE_COST) * (tile.width + EDGE_COST) * (EXTRA_COST if tile.extra else 1)
        waves = -(-tile.covering(m, n) // units)
        return waves * per_wave

    return min(tiles, key=cost)


def _card(tensor: torch.Tensor) -> tuple[int, int]:
    """Return the compute units, and the shared bytes for a block.

    A CPU tensor is for Triton's interpreter.
    """
    if not tensor.is_cuda:
        return 2, 128 << 10
    card = torch.cuda.get_device_properties(tensor.device)
    return card.multi_processor_count, getattr(card, "shared_memory_per_block_optin", 64 << 10)


def tile_for(out: torch.Tensor, tiles: Sequence[Tile] = POWERS_OF_TWO) -> Tile:
    """Return the best tile for a result, among those that fit in its card's shared memory."""
    units, shared_bytes = _card(out)
    least_stages = 1 if torch.version.hip else LEAST_STAGES
    fitting = [tile for tile in tiles if tile.stages(shared_bytes) >= least_stages]
    return best_tile(len(out), out.shape[1], units, fitting)


def _on_device_of(tensor: torch.Tensor) -> Any:
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()


def pointer_arguments(
    sizes: tuple[int, int, int], strides: Sequence[int], tile: Tile, in_double: bool
) -> tuple[dict[str, int], dict[str, Any]]:
    """Return the sizes and strides of `by_pointers`, and its constants.

    `strides` are A's, B's and then C's.
    """
    import triton.language as tl

    m, n, k = sizes
    # Masked lanes reach up to a tile past the end.
    spans = [
        (size + LONGEST_SIDE) * max(step, 1) for size, step in zip((m, k, k, n, m, n), strides, strict=True)
    ]
    reach = max(spans[0] + spans[1], spans[2] + spans[3], spans[4] + spans[5])
    names = ("m", "n", "k", "a_m", "a_k", "b_k", "b_n", "c_m", "c_n")
    return dict(zip(names, (*sizes, *strides), strict=True)), tile.constants() | {
        "RAGGED": k % tile.depth > 0,
        "SUM": tl.float64 if in_double else tl.float32,
        "INDEX": tl.int32 if reach < 2**31 else tl.int64,
        "num_warps": tile.warps,
    }


def by_pointers(
    a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, tile: Tile, in_double: bool = False
) -> None:
    """Multiply matrices of any strides and sizes into `out`."""
    from slowcase_kernels.gemm import triton_kernels

    m, k = a.shape
    n = b.shape[1]
    sizes, constants = pointer_arguments(
        (m, n, k), (*a.stride(), *b.stride(), *out.stride()), tile, in_double
    )
    stages = AMD_STAGES if torch.version.hip else tile.stages(_card(out)[1], a.itemsize)
    with _on_device_of(out):
        triton_kernels.by_pointers[(tile.covering(m, n),)](
            a, b, out, **sizes, risks=None, risk_limit=0, **constants, num_stages=stages
        )


def by_descriptors(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, tile: Tile) -> None:
    """Multiply row-major matrices into `out` by bulk copies. Their rows must be multiples of 16 bytes."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    from slowcase_kernels.gemm import triton_kernels

    m, k = a.shape
    n = b.shape[1]
    units, shared_bytes = _card(out)
    blocks = [(a, tile.rows, tile.depth)]
    for width in (tile.columns, tile.extra or tile.columns):
        blocks += [(b, tile.depth, width), (out, tile.rows, width)]
    descriptors = [TensorDescriptor.from_tensor(tensor, shape) for tensor, *shape in blocks]
    left_for_stages = shared_bytes - 2 * tile.rows * tile.width - 1024
    stages = AMD_STAGES if torch.version.hip else tile.stages(left_for_stages)
    with _on_device_of(out):
        triton_kernels.by_descriptors[(min(units, tile.covering(m, n)),)](
            *descriptors, m, n, k, **tile.constants(), num_warps=tile.warps, num_stages=stages
        )
