"""The baseline's answer, and the rule for how close to it another must come."""

import math
import time
from dataclasses import dataclass, field
from functools import cached_property

import torch

from slowcase.racing.checking import accuracy, precision, ties
from slowcase.racing.checking.accuracy import Allowance, Difference, is_inexact
from slowcase.racing.checking.chance import Chance
from slowcase.racing.checking.precision import BF16, FP32
from slowcase.racing.checking.sensitivity import MAX_TERMS, Sensitivity
from slowcase.racing.staging import arrays
from slowcase.racing.staging.answers import OUTPUT, Answer, Mismatch
from slowcase.racing.staging.stage import Player, Stage

RUNS = (3, 6, 12, 24, 48)  # of the nudged baseline; more are taken only while a contender fails
PATIENCE = 30  # seconds, for those of one output
PEAK_MARGIN, MEAN_MARGIN = 3, 2
# A small element may be a difference of terms ten times the typical size, each off by a few roundings.
CANCELLING = 48
BEYOND, EXACTLY = "beyond the tolerance", "and must match exactly"
UNSTEADY = "the baseline disagrees with itself from call to call"
KEEPS_STATE = "if it keeps state, such as a cache, put that back with setup="
TIES = "some integers differ from the baseline's, only where a tie could explain it"
BY_CHANCE = "its random numbers are not the baseline's, so only the statistics of its answer were checked"


@dataclass
class Verdict:
    fault: str | None = None
    notes: list[str] = field(default_factory=list)
    is_identical: bool = False


def rounding(epsilon: float, terms: float | torch.Tensor) -> float | torch.Tensor:
    """Two roundings of the result, and a sum of `terms` in any order, in fp32 or better."""
    return 2 * epsilon + (8 + 2 * terms**0.5) * min(epsilon, FP32)


def _placed(label: str, fault: str) -> str:
    return fault if label == OUTPUT else f"in {label}, {fault}"


class Standard:
    def __init__(
        self, stage: Stage, baseline: Player, answer: Answer, flops: float | None, tolerance: float | None
    ) -> None:
        self.stage, self.baseline, self.expected = stage, baseline, answer.copy()
        self.wanted, self._flops, self._tolerance = self.expected.parts, flops, tolerance
        self._sensitivity = Sensitivity(stage, baseline, self.expected)
        self._chance = Chance(stage, baseline, self.expected)
        self._by_chance: dict[Player, str | None] = {}

    def judge(self, player: Player, answer: Answer) -> Verdict:
        try:
            parts = answer.lined_up(self.expected)
        except Mismatch as mismatch:
            return Verdict(str(mismatch))
        self.stage.reset()  # what is allowed follows from the original inputs
        if label := answer.needless_effect(self.expected):
            return Verdict(f"it changes {label}, which the baseline leaves alone")
        for label, got in parts.items():
            if got.shape != (shape := self.wanted[label].shape):
                hint = f": {KEEPS_STATE}" if player is self.baseline else ""
                return Verdict(f"{label} has shape {tuple(got.shape)}, the reference {tuple(shape)}{hint}")
        differing = {
            label: got
            for label, got in parts.items()
            if got.numel() and not arrays.same_bits(got.to(self.wanted[label].device), self.wanted[label])
        }
        epsilons = {
            label: self._declared_epsilon(label, player, answer, got) for label, got in differing.items()
        }
        doubtful = {}
        for label, got in differing.items():
            allowed = self._plain_allowance(label, got, epsilons[label])
            if (found := accuracy.compare(got, self.wanted[label], allowed)).is_beyond_doubt:
                return Verdict(_placed(label, found.describe(BEYOND)))
            if found:
                doubtful[label] = got.clone(), found  # the baseline's next call may write to that memory
        verdict = self._by_evidence(player, doubtful, epsilons) if doubtful else Verdict()
        verdict.is_identical = not differing
        return verdict

    def _declared_epsilon(self, label: str, player: Player, answer: Answer, got: torch.Tensor) -> float:
        """From the types. Answering in a coarser one than the inputs' does not buy a looser check."""
        want, inputs = self.wanted[label], precision.coarsest(self.stage.inputs.tensors)
        own = max(precision.epsilon(got), precision.coarsest(self.stage.weights(player)))
        for side, value in ((answer, got), (self.expected, want)):
            if side.numbers and value.ndim == 0 and value.dtype in (torch.float64, torch.complex128):
                own = max(own, min(precision.of_number(value), inputs or FP32))
        return max(precision.epsilon(want), min(own, inputs or 1.0))

    def _must_match(self, label: str, got: torch.Tensor) -> bool:
        if self._tolerance is None and is_inexact(got) and is_inexact(self.wanted[label]):
            return accuracy.is_rearrangement(self.wanted[label], self.stage.inputs.tensors)
        return self._tolerance == 0 or not (is_inexact(got) and is_inexact(self.wanted[label]))

    def _floor(self, label: str) -> float:
        before = self.stage.owned(self.baseline).get(label)
        sources = arrays.parts(before) if before is not None else self.stage.inputs.tensors
        return accuracy.floor(self.wanted[label], sources)

    def _declared_terms(self, label: str) -> float:
        return min(MAX_TERMS, max(1.0, (self._flops or 0) / (2 * self.wanted[label].numel())))

    def _plain_allowance(self, label: str, got: torch.Tensor, epsilon: float) -> Allowance:
        """What needs no evidence."""
        if self._must_match(label, got):
            return Allowance()
        if self._tolerance is not None:
            return Allowance(self._tolerance, accuracy.root_mean_square(self.wanted[label]))
        terms = self._declared_terms(label) if self.wanted[label].numel() >= accuracy.FEW else 1
        return Allowance(rounding(epsilon, terms), self._floor(label))

    def _by_evidence(
        self, player: Player, doubtful: dict[str, tuple[torch.Tensor, Difference]], epsilons: dict[str, float]
    ) -> Verdict:
        verdict, random = Verdict(), {}
        for label, (got, found) in doubtful.items():
            are_integers = not (is_inexact(got) or is_inexact(self.wanted[label]))
            is_exact = self._must_match(label, got)
            is_open = self._tolerance != 0 if are_integers else self._tolerance is None and not is_exact
            if is_open and self._wildness:
                return Verdict(f"{UNSTEADY}, by more than rounding explains: {self._wildness}; {KEEPS_STATE}")
            epsilon = (
                max(epsilons[label], self._sensitivity.precisions.get(label, 0))
                if is_open
                else epsilons[label]
            )
            is_random = self._tolerance != 0 and label in self._chance.random_parts
            if is_open and are_integers and not is_random and self._could_be_ties(label, got, epsilon):
                verdict.notes.append(TIES)
                continue
            if is_open and not are_integers:
                found = self._against_scatter(label, got, epsilon)
            if found and is_random:
                random[label] = epsilon
            elif found:
                rule = (
                    EXACTLY
                    if is_exact
                    else f"{BEYOND} of {self._tolerance:.1e}"
                    if self._tolerance
                    else BEYOND
                )
                remarks = [UNSTEADY] if is_open and self._is_unsteady else []
                remarks += self._advice({name: part for name, (part, _) in doubtful.items()})
                return Verdict("; ".join([_placed(label, found.describe(rule)), *remarks]))
            if is_open and self._is_unsteady:
                verdict.notes.append(UNSTEADY)
        if random:
            if player not in self._by_chance:
                self._by_chance[player] = self._chance.fault(player, random)
            return Verdict(self._by_chance[player], [BY_CHANCE])
        return verdict

    @cached_property
    def _is_unsteady(self) -> bool:
        return any(scatter.peak.any() for scatter in self._sensitivity.repeated.values())

    @cached_property
    def _wildness(self) -> str | None:
        """Where the baseline's repeats differ too much to be evidence: a data race, or a hidden state."""
        if not self._is_unsteady:
            return None
        labels = [
            label
            for label in self.wanted
            if label not in self.expected.effects or label in self.expected.inplace
        ]
        floats = [self.wanted[label] for label in labels if is_inexact(self.wanted[label])]
        size = max(map(accuracy.typical_size, map(accuracy.sample, floats)), default=0.0)
        for label in labels:
            want, scatter = self.wanted[label], self._sensitivity.repeated[label]
            if scatter.unstable is not None:
                if (count := int(scatter.unstable.sum())) > (
                    want.numel() / 20 if self._sensitivity.sources else 0
                ):
                    return f"in {label}, {count} of {want.numel()} elements differ"
                continue
            epsilon = max(precision.epsilon(want), self._sensitivity.precisions.get(label, 0), FP32)
            band_sizes = 2.0 ** (torch.arange(len(scatter.peak)).to(scatter.peak) - len(scatter.peak) // 2)
            if (scatter.peak > 8 * math.sqrt(epsilon) * (band_sizes + size)).any():
                return f"in {label}, elements differ by up to {float(scatter.peak.max()):.2g}"
        return None

    def _nudge_size(self, epsilon: float) -> float:
        return min(BF16, max(epsilon, precision.coarsest(self._sensitivity.sources)))

    def _terms(self, label: str, epsilon: float) -> torch.Tensor:
        want, inputs = self.wanted[label], self.stage.inputs.tensors
        terms = torch.full_like(self._sensitivity.repeated[label].peak, self._declared_terms(label))
        if not self._sensitivity.sources:  # nothing can be measured, so the shapes must do
            return terms.clamp(min=min(MAX_TERMS, max((max(t.shape, default=1) for t in inputs), default=1)))
        if epsilon > FP32:  # the errors of a sum in fp32 are lost in those of the result
            return terms
        return self._sensitivity.terms[label].maximum(terms if want.numel() >= accuracy.FEW else terms.sign())

    def _against_scatter(self, label: str, got: torch.Tensor, epsilon: float) -> Difference:
        want, start = self.wanted[label], time.monotonic()
        terms, floor, size = self._terms(label, epsilon), self._floor(label), self._nudge_size(epsilon)
        repeated = self._sensitivity.repeated[label]
        # A more precise baseline shows none of the roundings on the way, nor does any show a sum's order.
        is_finer = max(precision.epsilon(want), self._sensitivity.precisions.get(label, 0)) < epsilon
        order = terms.sqrt() * min(epsilon, FP32) / epsilon / 4 / PEAK_MARGIN
        scale = order.clamp(min=1.5 if is_finer else 1) * min(1, epsilon / size)
        for runs in RUNS:
            nudged = self._sensitivity.nudged(size, runs)[label]
            peak = PEAK_MARGIN * repeated.peak.maximum(scale * nudged.peak)
            peak = peak.clamp(min=CANCELLING * min(epsilon, FP32) * floor)
            mean = MEAN_MARGIN * repeated.mean.maximum(scale * nudged.mean)
            found = accuracy.compare(got, want, Allowance(rounding(epsilon, terms), floor, peak, mean))
            is_hopeless = runs > RUNS[0] and found.wrong > max(1000, found.size / 10)
            if not found or is_hopeless or time.monotonic() - start > PATIENCE:
                break
        return found

    def _could_be_ties(self, label: str, got: torch.Tensor, epsilon: float) -> bool:
        """Whether the baseline, nudged, changes the same elements, by as much and about as many."""
        want, start = self.wanted[label], time.monotonic()
        got = got.to(want.device)
        if ties.pick_equal_values(got, want, self.stage.inputs.tensors):
            return True
        size = self._nudge_size(epsilon)
        size = 16 * size if size <= FP32 else size  # for the order of a sum before the choice
        for runs in RUNS if self._sensitivity.sources else ():
            nudged = self._sensitivity.nudged(size, runs)[label]
            assert nudged.unstable is not None
            if (nudged.unstable | (got == want)).all():
                peak = PEAK_MARGIN * nudged.peak.max().expand_as(nudged.peak)
                allowed = Allowance(torch.zeros_like(peak), 0, peak, MEAN_MARGIN * nudged.mean)
                return not accuracy.compare(got.double(), want.double(), allowed)
            if time.monotonic() - start > PATIENCE:
                break
        return False

    def _advice(self, parts: dict[str, torch.Tensor]) -> list[str]:
        if not all(is_inexact(got) and is_inexact(self.wanted[label]) for label, got in parts.items()):
            return []
        least = max(
            accuracy.least_tolerance(got, self.wanted[label], accuracy.root_mean_square(self.wanted[label]))
            for label, got in parts.items()
        )
        if not 0 < least < 0.5:  # a tolerance as large as the values is no advice
            return []
        # With room for other random inputs, and for the outputs that passed.
        least = 2 * max(least, 2 * precision.coarsest(self.wanted.values()))
        unit = 10 ** math.floor(math.log10(least))
        return [f"tolerance={math.ceil(least / unit) * unit:.0e} would pass"]
