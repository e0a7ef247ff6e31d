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
Change = Callable[[torch.Tensor, torch.Generator], None]


@dataclass
class Scatter:
    """By band, over some runs: the largest difference of an element, and the largest mean of a run."""

    peak: torch.Tensor
    mean: torch.Tensor
    unstable: torch.Tensor | None  # of integers: those that have changed

    @classmethod
    def none(cls, want: torch.Tensor) -> "Scatter":
        zeros = torch.zeros(bands.COUNT, dtype=torch.float64, device=want.device)
        return cls(
            zeros, zeros, None if accuracy.is_inexact(want) else torch.zeros_like(want, dtype=torch.bool)
        )

    def add(self, got: torch.Tensor, want: torch.Tensor) -> None:
        total, count = torch.zeros_like(self.mean), torch.zeros_like(self.mean)
        for error, band in _errors(got, want):
            self.peak = self.peak.maximum(bands.reduce(error, band, "amax"))
            total += bands.reduce(error, band, "sum")
            count += bands.reduce(torch.ones_like(error), band, "sum")
        self.mean = self.mean.maximum(total / count.clamp(min=1))
        if self.unstable is not None:
            self.unstable |= got.to(want.device) != want


def _errors(got: torch.Tensor, want: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    for ours, theirs in accuracy.chunks(got, want):
        theirs = accuracy.widen(theirs)
        yield (accuracy.widen(ours) - theirs).abs().nan_to_num(0, 0), bands.of(theirs.abs())


def nudge(size: float, values: torch.Tensor, generator: torch.Generator) -> None:
    """Half of the elements go up or down, by one unit in the last place if `size` is their epsilon."""
    draws = torch.randint(4, values.shape, generator=generator, device=values.device, dtype=torch.int8)
    signs = (draws == 0).to(values.dtype) - (draws == 1).to(values.dtype)
    values.add_(values * signs, alpha=0.75 * size)


def _shrink(share: float, values: torch.Tensor, generator: torch.Generator) -> None:
    draws = torch.rand(values.shape, generator=generator, device=values.device, dtype=torch.float32)
    values.sub_(values * (draws < share), alpha=1 / 16)


def change_within_range(values: torch.Tensor, change: Change, seed: int) -> None:
    """Change the values in place, but keep them in the range that they had, which a call may insist on."""
    before, (least, most) = values.clone(), values.nan_to_num(0).aminmax()
    change(values, torch.Generator(values.device).manual_seed(seed))
    values.copy_(values.clamp(least, most).where(before.isfinite(), before))


class Sensitivity:
    """Each kind of evidence is gathered only when it is first asked for."""

    def __init__(self, stage: Stage, baseline: Player, expected: Answer) -> None:
        self._stage, self._baseline, self._expected, self._wanted = stage, baseline, expected, expected.parts
        self._nudged: dict[float, dict[str, Scatter]] = {}
        self._runs: dict[float, int] = {}
        self._seed = 0

    @cached_property
    def sources(self) -> list[torch.Tensor]:
        """The memory of its floating-point inputs and weights."""
        found = {}
        for tensor in self._stage.memory(self._baseline):
            real = (
                torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
                if tensor.is_complex()
                else tensor
            )
            memory = arrays.storage_bytes(real)
            if calling.holds_measurements(real) and len(memory) % real.itemsize == 0:
                found[arrays.address(real)] = memory.view(real.dtype)
        return list(found.values())

    @contextmanager
    def _changed(self, change: Change | None) -> Iterator[None]:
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
        """Each part's name, new value and expected value."""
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
        found = self._empty()
        for _ in range(REPEATS):
            for label, got, want in self._run(None):
                if not arrays.same_bits(got, want):
                    found[label].add(got, want)
        return found

    def nudged(self, size: float, runs: int) -> dict[str, Scatter]:
        if size not in self._nudged:
            self._nudged[size], self._runs[size] = self._empty(), 0
        while self._runs[size] < runs:
            self._runs[size] += 1
            for label, got, want in self._run(partial(nudge, size)):
                self._nudged[size][label].add(got, want)
        return self._nudged[size]

    @cached_property
    def terms(self) -> dict[str, torch.Tensor]:
        """By band, about how many inputs reach an element: n do, if changing one in n moves most elements."""
        found = {label: torch.ones_like(scatter.peak) for label, scatter in self.repeated.items()}
        for share in SHARES:
            has_moved = False
            for label, got, want in self._run(partial(_shrink, share)):
                noise, votes = self.repeated[label].peak, torch.zeros_like(found[label])
                for error, band in _errors(got, want):
                    votes += bands.reduce((error > 2 * noise[band]).double() - 0.5, band, "sum")
                found[label][votes > 0] = min(4 / share, MAX_TERMS)
                has_moved |= bool((votes > 0).any())
            if not has_moved:
                break
        return found

    @cached_property
    def precisions(self) -> dict[str, float]:
        watcher = precision.PrecisionWatcher()
        with self._changed(None), suppress(Exception):  # some calls cannot be watched
            parts = self._stage.answer_again(self._baseline, self._expected, watcher.watching()).parts
            return {label: watcher.of(part) for label, part in parts.items()}
        return {}
