"""Elements within a factor of two in size form a band, and share their evidence."""

from typing import Literal

import torch

COUNT = 256
MAX_LANES = 4096


def of(sizes: torch.Tensor) -> torch.Tensor:
    """Return the band of each size. Zeros have band 0."""
    exponents = torch.frexp(sizes).exponent.long()
    return (exponents + COUNT // 2).clamp_(1, COUNT - 1).masked_fill_(sizes == 0, 0)


def reduce(values: torch.Tensor, band: torch.Tensor, how: Literal["sum", "amax"]) -> torch.Tensor:
    """Return the sum or the maximum of the values in each band, where `band` gives each value's."""
    # Into many lanes first: a GPU's threads would otherwise queue on a few addresses.
    lanes = min(MAX_LANES, len(values) // COUNT + 1) if values.is_cuda else 1
    if lanes > 1:
        band = band + COUNT * (torch.arange(len(band), device=band.device) % lanes)
    table = values.new_zeros(lanes * COUNT).scatter_reduce_(0, band, values, how).view(lanes, COUNT)
    return table.sum(0) if how == "sum" else table.amax(0)
