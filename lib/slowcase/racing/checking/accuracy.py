"""How far one output is from the baseline's, element by element."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from slowcase.racing.checking import bands
from slowcase.racing.staging.arrays import bits

CHUNK = 1 << 24  # elements compared at once, which bounds the memory that a check takes
SAMPLE = 1 << 14
FEW = 16  # fewer elements than this say too little about an output's typical size
SMALL_UPDATE = 1 / 8  # of what it is added to
CROWD = 3  # elements at their limit that a band may hold beyond its mean error


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def has_nan(tensor: torch.Tensor) -> bool:
    return is_inexact(tensor) and bool(tensor.isnan().any())


def _poison_bits(tensor: torch.Tensor) -> int:
    if tensor.dtype == torch.bool:
        return 1
    if is_inexact(tensor):
        return -2  # a NaN whose payload no arithmetic produces
    return int.from_bytes(b"\x5a" * tensor.element_size())


def poison(tensor: torch.Tensor) -> None:
    bits(tensor).fill_(_poison_bits(tensor))


def widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def chunks(got: torch.Tensor, want: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    return zip(got.to(want.device).reshape(-1).split(CHUNK), want.reshape(-1).split(CHUNK), strict=True)


def sample(tensor: torch.Tensor) -> torch.Tensor:
    return widen(tensor.reshape(-1)[:: tensor.numel() // SAMPLE | 1])


def root_mean_square(tensor: torch.Tensor) -> float:
    """Of the finite elements."""
    sizes = (widen(chunk).abs().nan_to_num(0, 0) for chunk in tensor.reshape(-1).split(CHUNK))
    return math.hypot(*(float(torch.linalg.vector_norm(c)) for c in sizes)) / math.sqrt(tensor.numel() or 1)


def typical_size(values: torch.Tensor) -> float:
    """Of a sample's ordinary elements: not zeros, a mask's value or outliers."""
    sizes = values.abs().cpu().numpy()
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    if len(sizes):
        largest = sizes == sizes.max()
        sizes = sizes[~largest] if 0.1 < largest.mean() < 1 else sizes
        return 1.5 * float(np.median(sizes[sizes <= 1e4 * np.quantile(sizes, 0.05)]))
    return 0.0


def floor(want: torch.Tensor, sources: Sequence[torch.Tensor]) -> float:
    """The size that errors near zero are held against. For a small update of a source, the update's."""
    if want.numel() < FEW:
        return 0.0
    values = sample(want)
    alike = [source for source in sources if source.shape == want.shape and is_inexact(source)][:8]
    updates = [values - sample(source).to(values.device) for source in alike]
    # Not tanh(x), say, which is near x in most of its elements, and yet is worked out anew.
    small = [
        update for update in updates if root_mean_square(update) < SMALL_UPDATE * root_mean_square(values)
    ]
    return min([typical_size(values), *filter(None, map(typical_size, small))])


def is_rearrangement(want: torch.Tensor, inputs: Sequence[torch.Tensor]) -> bool:
    """Whether `want` holds just the elements of one input, or of all: a copy, transpose or join."""

    def checksum(group: Sequence[torch.Tensor]) -> int:
        pieces = (piece for tensor in group for piece in tensor.reshape(-1).split(CHUNK))
        return sum(int(bits(piece.to(want.dtype)).sum()) for piece in pieces) % 2**64

    floats = [t for t in inputs if is_inexact(t) and t.is_complex() == want.is_complex()]
    groups = [floats, *([t] for t in floats if len(floats) > 1)]
    candidates = [group for group in groups if sum(t.numel() for t in group) == want.numel()]
    return bool(candidates) and checksum([want]) in map(checksum, candidates)


@dataclass(frozen=True)
class Allowance:
    """An element may be off by `relative` x (its size + `floor`), or by `peak`. Tensors go by band."""

    relative: float | torch.Tensor = 0.0
    floor: float = 0.0
    peak: torch.Tensor | None = None
    mean: torch.Tensor | None = None  # what a band's errors may come to on average, beyond the first


@dataclass
class Difference:
    size: int
    wrong: int = 0
    unwritten: int = 0
    nans: int = 0
    example: str = ""
    is_crowded: bool = False  # no element is too far, but too many are nearly so

    @property
    def is_beyond_doubt(self) -> bool:
        return bool(self.nans) or 2 * self.unwritten > self.wrong

    def __bool__(self) -> bool:
        return bool(self.wrong) or self.is_crowded

    def describe(self, rule: str) -> str:
        if not self.wrong:
            return f"its {self.size} elements differ {rule} on average"
        where = self.example.partition(":")[0]
        if 2 * self.unwritten > self.wrong:
            return f"{self.unwritten} of {self.size} elements were never written, {where}"
        if self.nans:
            return f"{self.nans} of {self.size} elements are NaN, {where}"
        return f"{self.wrong} of {self.size} elements differ {rule}, {self.example}"


def _agreement(
    got: torch.Tensor, want: torch.Tensor, allowed: Allowance
) -> tuple[torch.Tensor, torch.Tensor | int]:
    """Which elements agree, and by band how far their errors exceed the mean that is allowed."""
    if not (is_inexact(got) or is_inexact(want)):
        return got.long() == want.long(), 0
    got, want = widen(got), widen(want)
    same = (got == want) | (got.isnan() & want.isnan())
    error, size = (got - want).abs(), want.abs()
    # Phrased as "within", so that a NaN fails.
    if allowed.peak is None or allowed.mean is None:
        return same | (want.isfinite() & (error <= allowed.relative * (size + allowed.floor))), 0
    band = bands.of(size)
    rounding = torch.as_tensor(allowed.relative)[band] * (size + allowed.floor)
    limit = rounding.maximum(allowed.peak[band])
    excess = ((error - rounding.maximum(allowed.mean[band])) / limit).nan_to_num(0, 0, 0)
    return same | (want.isfinite() & (error <= limit)), bands.reduce(excess, band, "sum")


def compare(got: torch.Tensor, want: torch.Tensor, allowed: Allowance) -> Difference:
    found, excess = Difference(want.numel()), torch.zeros((), device=want.device)
    for number, (ours, theirs) in enumerate(chunks(got, want)):
        agrees, more = _agreement(ours, theirs, allowed)
        excess, bad = excess + more, ~agrees
        if not bad.any():
            continue
        if not found.wrong:
            first = int(bad.byte().argmax())
            place = [int(index) for index in np.unravel_index(number * CHUNK + first, want.shape)]
            found.example = f"first at {place}: {ours[first].item()} instead of {theirs[first].item()}"
        found.wrong += int(bad.sum())
        found.nans += int((bad & widen(ours).isnan()).sum())
        if ours.dtype != torch.bool:
            found.unwritten += int(
                (bad & (bits(ours) == _poison_bits(ours)).view(len(ours), -1).all(1)).sum()
            )
    found.is_crowded = bool((excess > CROWD).any())
    return found


def least_tolerance(got: torch.Tensor, want: torch.Tensor, scale: float) -> float:
    """The least `tolerance=` under which `got` passes, if `scale` is the root mean square of `want`."""
    worst = 0.0
    for ours, theirs in chunks(got, want):
        ours, theirs = widen(ours), widen(theirs)
        shares = ((ours - theirs).abs() / (theirs.abs() + scale)).nan_to_num(math.inf, math.inf)
        same = (ours == theirs) | (ours.isnan() & theirs.isnan())
        worst = max(worst, float(shares.masked_fill(same, 0).max()) if len(shares) else 0.0)
    return worst
