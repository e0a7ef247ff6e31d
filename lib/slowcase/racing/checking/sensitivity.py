"""How much the baseline's own answer moves: on a repeat, and when its inputs move by a rounding error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial

import torch

from slowcase.racing.checking import accuracy, bands, precision
from slowcase.racing.staging import arrays, calling
from slowcase.racing.staging.answers import Answer
from slowcase.racing.staging.stage import Player, Stage

REPEATS = 2
SHARES = [8.0**-power for power in range(1, 7)]  # of the input's elements that a probe changes
MAX_TERMS = 1 << 17
SHRINKAGE = 1 / 16  # of each element that a probe changes
NOISE_MARGIN = 2  # an element has moved if it differs by more than this many times what a repeat shows
TERMS_MARGIN = 4  # on the number of terms that a probe's share implies
NUDGE_STEP = 0.75  # of a nudge's size
Change = Callable[[torch.Tensor, torch.Generator], None]


@dataclass
class Scatter:
    """How far an output has moved over some runs.

    By band, `peak` is the largest difference of an element, and `mean` the largest mean of a run.
    """

    peak: torch.Tensor
    mean: torch.Tensor
    unstable: torch.Tensor | None  # for an output of integers, which elements have changed

    @classmethod
    def none(cls, want: torch.Tensor) -> "Scatter":
        """Return the scatter of an output like `want` before any run."""
        zeros = torch.zeros(bands.COUNT, dtype=torch.float64, device=want.device)
        unstable = None if accuracy.is_inexact(want) else torch.zeros_like(want, dtype=torch.bool)
        return cls(zeros, zeros, unstable)

    def add(self, got: torch.Tensor, want: torch.Tensor) -> None:
        """Take in one more run, which gave `got`."""
        total = torch.zeros_like(self.mean)
        count = torch.zeros_like(self.mean)
        for error, band in _errors(got, want):
            self.peak = self.peak.maximum(bands.reduce(error, band, "amax"))
            total += bands.reduce(error, band, "sum")
            count += bands.reduce(torch.ones_like(error), band, "sum")
        self.mean = self.mean.maximum(total / count.clamp(min=1))
        if self.unstable is not None:
            self.unstable |= got.to(want.device) != want


def _errors(got: torch.Tensor, want: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield each element's error and its band, a chunk at a time."""
    for ours, theirs in accuracy.chunks(got, want):
        theirs = accuracy.widen(theirs)
        yield (accuracy.widen(ours) - theirs).abs().nan_to_num(0, 0), bands.of(theirs.abs())


def nudge(size: float, values: torch.Tensor, generator: torch.Generator) -> None:
    """Move half of the elements up or down, by one unit in the last place if `size` is their epsilon."""
    draws = torch.randint(4, values.shape, generator=generator, device=values.device, dtype=torch.int8)
    signs = (draws == 0).to(values.dtype) - (draws == 1).to(values.dtype)
    values.add_(values * signs, alpha=NUDGE_STEP * size)


def _shrink(share: float, values: torch.Tensor, generator: torch.Generator) -> None:
    """Make a random share of the elements a little smaller."""
    draws = torch.rand(values.shape, generator=generator, device=values.device, dtype=torch.float32)
    values.sub_(values * (draws < share), alpha=SHRINKAGE)


def change_within_range(values: torch.Tensor, change: Change, seed: int) -> None:
    """Change the values in place, but keep them in the range that they had, which a call may insist on."""
    before = values.clone()
    least, most = values.nan_to_num(0).aminmax()
    change(values, torch.Generator(values.device).manual_seed(seed))
    values.copy_(values.clamp(least, most).where(before.isfinite(), before))


class Sensitivity:
    """Evidence of how far the baseline's answer moves. Each kind is gathered when it is first asked for."""

    def __init__(self, stage: Stage, baseline: Player, expected: Answer) -> None:
        self._stage = stage
        self._baseline = baseline
        self._expected = expected
        self._wanted = expected.parts
        self._nudged: dict[float, dict[str, Scatter]] = {}  # by the nudge's size
        self._runs: dict[float, int] = {}  # how many have gone into each of those
        self._seed = 0

    @cached_property
    def sources(self) -> list[torch.Tensor]:
        """The memory of the baseline's floating-point inputs and weights."""
        by_address = {}
        for tensor in self._stage.memory(self._baseline):
            real = tensor
            if tensor.is_complex():
                real = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
            memory = arrays.storage_bytes(real)
            if calling.holds_measurements(real) and len(memory) % real.itemsize == 0:
                by_address[arrays.address(real)] = memory.view(real.dtype)
        return list(by_address.values())

    @contextmanager
    def _changed(self, change: Change | None) -> Iterator[None]:
        """Reset the stage, and apply the change, if there is one, to all the sources until the block ends."""
        self._stage.reset()
        sources = self.sources if change else []
        try:
            for chunk in (chunk for source in sources for chunk in source.split(accuracy.CHUNK)):
                assert change
                self._seed += 1
                change_within_range(chunk, change, self._seed)
            yield
        finally:
            self._stage.restore(map(arrays.address, sources))

    def _run(self, change: Change | None) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        """Call the baseline on changed sources, and yield each part's name, new value and expected value."""
        with self._changed(change):
            parts = {}
            with suppress(Exception):  # it may refuse changed values, as of a matrix that must be definite
                parts = self._stage.answer_again(self._baseline, self._expected).parts
            for label, want in self._wanted.items():
                if label in parts and parts[label].shape == want.shape:
                    yield label, parts[label], want

    def _empty(self) -> dict[str, Scatter]:
        return {label: Scatter.none(want) for label, want in self._wanted.items()}

    @cached_property
    def repeated(self) -> dict[str, Scatter]:
        """How far each part moves when the call is repeated on the same inputs."""
        scatters = self._empty()
        for _ in range(REPEATS):
            for label, got, want in self._run(None):
                if not arrays.same_bits(got, want):
                    scatters[label].add(got, want)
        return scatters

    def nudged(self, size: float, runs: int) -> dict[str, Scatter]:
        """Return how far each part moves over at least `runs` calls on sources that are nudged by `size`."""
        if size not in self._nudged:
            self._nudged[size] = self._empty()
            self._runs[size] = 0
        while self._runs[size] < runs:
            self._runs[size] += 1
            for label, got, want in self._run(partial(nudge, size)):
                self._nudged[size][label].add(got, want)
        return self._nudged[size]

    @cached_property
    def terms(self) -> dict[str, torch.Tensor]:
        """About how many inputs reach an element of each part, by band.

        n of them do, if changing one input in n moves most of the band's elements.
        """
        terms = {label: torch.ones_like(scatter.peak) for label, scatter in self.repeated.items()}
        for share in SHARES:
            has_moved = False
            for label, got, want in self._run(partial(_shrink, share)):
                noise = self.repeated[label].peak
                votes = torch.zeros_like(terms[label])
                for error, band in _errors(got, want):
                    # Each element votes a half for the band having moved, or a half against.
                    votes += bands.reduce((error > NOISE_MARGIN * noise[band]).double() - 0.5, band, "sum")
                terms[label][votes > 0] = min(TERMS_MARGIN / share, MAX_TERMS)
                has_moved |= bool((votes > 0).any())
            if not has_moved:
                break
        return terms

    @cached_property
    def precisions(self) -> dict[str, float]:
        """The epsilon of the coarsest arithmetic behind each part, if the call can be watched."""
        watcher = precision.PrecisionWatcher()
        with self._changed(None), suppress(Exception):  # some calls cannot be watched
            parts = self._stage.answer_again(self._baseline, self._expected, watcher.watching()).parts
            return {label: watcher.of(part) for label, part in parts.items()}
        return {}
