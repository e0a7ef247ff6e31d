"""How far one output is from the baseline's, element by element."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from slowcase.racing.checking import bands
from slowcase.racing.staging.arrays import bits

CHUNK = 1 << 24  # elements compared at once, which bounds the memory that a check takes
SAMPLE = 1 << 14  # about how many elements a sample has
FEW = 16  # fewer elements than this say too little about an output's typical size
SMALL_UPDATE = 1 / 8  # of what it is added to
CROWD = 3  # elements at their limit that a band may hold beyond its mean error
MAX_SOURCES = 8  # that an output is tried as a small update of
MASK_SHARE = 0.1  # if more of the elements than this share the largest size, that is a mask's value
# An outlier is more than OUTLIER_FACTOR times this quantile of the sizes.
OUTLIER_QUANTILE = 0.05
OUTLIER_FACTOR = 1e4
TYPICAL_OVER_MEDIAN = 1.5


def is_inexact(tensor: torch.Tensor) -> bool:
    """Say whether the tensor holds floating-point or complex numbers."""
    return tensor.is_floating_point() or tensor.is_complex()


def has_nan(tensor: torch.Tensor) -> bool:
    """Say whether any element is NaN."""
    return is_inexact(tensor) and bool(tensor.isnan().any())


def _poison_bits(tensor: torch.Tensor) -> int:
    if tensor.dtype == torch.bool:
        return 1
    if is_inexact(tensor):
        return -2  # a NaN whose payload no arithmetic produces
    return int.from_bytes(b"\x5a" * tensor.element_size())


def poison(tensor: torch.Tensor) -> None:
    """Fill the tensor with the marker by which `compare` knows an element that was never written."""
    bits(tensor).fill_(_poison_bits(tensor))


def widen(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor in fp64, or in complex128 if it is complex."""
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def chunks(got: torch.Tensor, want: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Return both tensors' elements in matching flat pieces, on the device of `want`."""
    return zip(got.to(want.device).reshape(-1).split(CHUNK), want.reshape(-1).split(CHUNK), strict=True)


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """Return evenly spaced elements of the tensor, widened. The stride is odd."""
    return widen(tensor.reshape(-1)[:: tensor.numel() // SAMPLE | 1])


def root_mean_square(tensor: torch.Tensor) -> float:
    """Return the root mean square, in which elements that are not finite count as zero."""
    sizes = (widen(chunk).abs().nan_to_num(0, 0) for chunk in tensor.reshape(-1).split(CHUNK))
    return math.hypot(*(float(torch.linalg.vector_norm(chunk_sizes)) for chunk_sizes in sizes)) / math.sqrt(
        tensor.numel() or 1
    )


def typical_size(values: torch.Tensor) -> float:
    """Return the size of a sample's ordinary elements, leaving out zeros, a mask's value and outliers."""
    sizes = values.abs().cpu().numpy()
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    if not len(sizes):
        return 0.0
    is_largest = sizes == sizes.max()
    if MASK_SHARE < is_largest.mean() < 1:
        sizes = sizes[~is_largest]
    ordinary = sizes[sizes <= OUTLIER_FACTOR * np.quantile(sizes, OUTLIER_QUANTILE)]
    return TYPICAL_OVER_MEDIAN * float(np.median(ordinary))


def floor(want: torch.Tensor, sources: Sequence[torch.Tensor]) -> float:
    """Return the size that errors near zero are held against.

    That is the typical size of `want`, or of the update if `want` is a small update of one of the `sources`.
    """
    if want.numel() < FEW:
        return 0.0
    values = sample(want)
    alike = [source for source in sources if source.shape == want.shape and is_inexact(source)][:MAX_SOURCES]
    updates = [values - sample(source).to(values.device) for source in alike]
    # Not tanh(x), say, which is near x in most of its elements, and yet is worked out anew.
    small = [
        update for update in updates if root_mean_square(update) < SMALL_UPDATE * root_mean_square(values)
    ]
    return min([typical_size(values), *filter(None, map(typical_size, small))])


def is_rearrangement(want: torch.Tensor, inputs: Sequence[torch.Tensor]) -> bool:
    """Say whether `want` holds just the elements of one input, or of all: a copy, transpose or join."""

    def checksum(group: Sequence[torch.Tensor]) -> int:
        pieces = (piece for tensor in group for piece in tensor.reshape(-1).split(CHUNK))
        return sum(int(bits(piece.to(want.dtype)).sum()) for piece in pieces) % 2**64

    floats = [tensor for tensor in inputs if is_inexact(tensor) and tensor.is_complex() == want.is_complex()]
    groups = [floats]
    if len(floats) > 1:
        groups += [[tensor] for tensor in floats]
    candidates = [group for group in groups if sum(t.numel() for t in group) == want.numel()]
    return bool(candidates) and checksum([want]) in map(checksum, candidates)


@dataclass(frozen=True)
class Allowance:
    """How far an element may be off: by `relative` x (its size + `floor`), or by `peak`.

    A field that is a tensor has a value for each band.
    """

    relative: float | torch.Tensor = 0.0
    floor: float = 0.0
    peak: torch.Tensor | None = None
    mean: torch.Tensor | None = None  # what a band's errors may come to on average, beyond the first


@dataclass
class Difference:
    """How an output differs from the baseline's, in counts of elements. It is false if they agree."""

    size: int
    wrong: int = 0
    unwritten: int = 0
    nans: int = 0
    example: str = ""
    is_crowded: bool = False  # no element is too far, but too many are nearly so

    @property
    def _is_mostly_unwritten(self) -> bool:
        return 2 * self.unwritten > self.wrong

    @property
    def is_beyond_doubt(self) -> bool:
        """Whether no evidence could excuse it: there are NaNs, or most wrong elements were never written."""
        return bool(self.nans) or self._is_mostly_unwritten

    def __bool__(self) -> bool:
        return bool(self.wrong) or self.is_crowded

    def describe(self, rule: str) -> str:
        """Put the difference in words. `rule` is what was broken, such as "beyond the tolerance"."""
        if not self.wrong:
            return f"its {self.size} elements differ {rule} on average"
        where = self.example.partition(":")[0]
        if self._is_mostly_unwritten:
            return f"{self.unwritten} of {self.size} elements were never written, {where}"
        if self.nans:
            return f"{self.nans} of {self.size} elements are NaN, {where}"
        return f"{self.wrong} of {self.size} elements differ {rule}, {self.example}"


def _agreement(
    got: torch.Tensor, want: torch.Tensor, allowed: Allowance
) -> tuple[torch.Tensor, torch.Tensor | int]:
    """Return which elements agree, and by band how far their errors exceed the mean that is allowed."""
    if not (is_inexact(got) or is_inexact(want)):
        return got.long() == want.long(), 0
    got, want = widen(got), widen(want)
    same = (got == want) | (got.isnan() & want.isnan())
    error = (got - want).abs()
    size = want.abs()
    # Phrased as "within", so that a NaN fails.
    if allowed.peak is None or allowed.mean is None:
        return same | (want.isfinite() & (error <= allowed.relative * (size + allowed.floor))), 0
    band = bands.of(size)
    rounding = torch.as_tensor(allowed.relative)[band] * (size + allowed.floor)
    limit = rounding.maximum(allowed.peak[band])
    excess = ((error - rounding.maximum(allowed.mean[band])) / limit).nan_to_num(0, 0, 0)
    return same | (want.isfinite() & (error <= limit)), bands.reduce(excess, band, "sum")


def compare(got: torch.Tensor, want: torch.Tensor, allowed: Allowance) -> Difference:
    """Count the elements of `got` that are further from `want` than is allowed."""
    difference = Difference(want.numel())
    excess = torch.zeros((), device=want.device)
    for number, (ours, theirs) in enumerate(chunks(got, want)):
        agrees, chunk_excess = _agreement(ours, theirs, allowed)
        excess = excess + chunk_excess
        bad = ~agrees
        if not bad.any():
            continue
        if not difference.wrong:
            first = int(bad.byte().argmax())
            place = [int(index) for index in np.unravel_index(number * CHUNK + first, want.shape)]
            difference.example = f"first at {place}: {ours[first].item()} instead of {theirs[first].item()}"
        difference.wrong += int(bad.sum())
        difference.nans += int((bad & widen(ours).isnan()).sum())
        if ours.dtype != torch.bool:
            is_poison = (bits(ours) == _poison_bits(ours)).view(len(ours), -1).all(1)
            difference.unwritten += int((bad & is_poison).sum())
    difference.is_crowded = bool((excess > CROWD).any())
    return difference


def least_tolerance(got: torch.Tensor, want: torch.Tensor, scale: float) -> float:
    """Return the least `tolerance=` under which `got` passes. `scale` is the root mean square of `want`."""
    worst = 0.0
    for ours, theirs in chunks(got, want):
        ours, theirs = widen(ours), widen(theirs)
        shares = ((ours - theirs).abs() / (theirs.abs() + scale)).nan_to_num(math.inf, math.inf)
        same = (ours == theirs) | (ours.isnan() & theirs.isnan())
        worst = max(worst, float(shares.masked_fill(same, 0).max()) if len(shares) else 0.0)
    return worst
