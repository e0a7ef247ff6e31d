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
PEAK_MARGIN = 3  # an element may be off by this many times the baseline's largest movement
MEAN_MARGIN = 2  # and a band, on average, by this many times its mean movement
FINER_MARGIN = 1.5  # on both, where the baseline is the more precise
ORDER_SHARE = 1 / 4  # of sqrt(terms) roundings, which the order of a sum may cost
# A small element may be a difference of terms ten times the typical size, each off by a few roundings.
CANCELLING = 48
# No more nudged runs are taken for an output with more wrong elements than this, and than one in so many.
HOPELESS_COUNT = 1000
HOPELESS_ONE_IN = 10
# The baseline's repeats are no evidence if more than one integer in so many changes, or if a float moves
# by more than so many square roots of its epsilon.
WILD_ONE_IN = 20
WILD_FACTOR = 8
TIE_NUDGE_FACTOR = 16  # for the order of a sum before the choice, in fp32 or better
MAX_ADVISED_TOLERANCE = 0.5  # a tolerance as large as the values is no advice
BEYOND = "beyond the tolerance"
EXACTLY = "and must match exactly"
UNSTEADY = "the baseline disagrees with itself from call to call"
KEEPS_STATE = "if it keeps state, such as a cache, put that back with setup="
TIES = "some integers differ from the baseline's, only where a tie could explain it"
BY_CHANCE = "its random numbers are not the baseline's, so only the statistics of its answer were checked"


@dataclass
class Verdict:
    """What was decided about one answer. `fault` says why it is wrong, and is None if it passes."""

    fault: str | None = None
    notes: list[str] = field(default_factory=list)
    is_identical: bool = False


def rounding(epsilon: float, terms: float | torch.Tensor) -> float | torch.Tensor:
    """Return the relative error that rounding explains.

    It allows for two roundings of the result, and a sum of `terms` in any order, in fp32 or better.
    """
    return 2 * epsilon + (8 + 2 * terms**0.5) * min(epsilon, FP32)


def _placed(label: str, fault: str) -> str:
    """Return the fault with the name of the part that it is in, unless that is the only output."""
    return fault if label == OUTPUT else f"in {label}, {fault}"


class Standard:
    """The baseline's answer on one set of inputs, against which other answers are judged."""

    def __init__(
        self, stage: Stage, baseline: Player, answer: Answer, flops: float | None, tolerance: float | None
    ) -> None:
        self.stage = stage
        self.baseline = baseline
        self.expected = answer.copy()
        self.wanted = self.expected.parts
        self._flops = flops
        self._tolerance = tolerance
        self._sensitivity = Sensitivity(stage, baseline, self.expected)
        self._chance = Chance(stage, baseline, self.expected)
        self._by_chance: dict[Player, str | None] = {}  # the fault in each one's statistics, if any

    def judge(self, player: Player, answer: Answer) -> Verdict:
        """Judge the player's answer. The baseline is called again only if plain rounding falls short."""
        try:
            parts = answer.lined_up(self.expected)
        except Mismatch as mismatch:
            return Verdict(str(mismatch))
        self.stage.reset()  # what is allowed follows from the original inputs
        if label := answer.needless_effect(self.expected):
            return Verdict(f"it changes {label}, which the baseline leaves alone")
        for label, got in parts.items():
            shape = self.wanted[label].shape
            if got.shape != shape:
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
            difference = accuracy.compare(got, self.wanted[label], allowed)
            if difference.is_beyond_doubt:
                return Verdict(_placed(label, difference.describe(BEYOND)))
            if difference:
                doubtful[label] = got.clone(), difference  # the baseline's next call may write to that memory
        verdict = self._by_evidence(player, doubtful, epsilons) if doubtful else Verdict()
        verdict.is_identical = not differing
        return verdict

    def _declared_epsilon(self, label: str, player: Player, answer: Answer, got: torch.Tensor) -> float:
        """Return the epsilon that the types imply for a part.

        Answering in a coarser type than the inputs' does not buy a looser check.
        """
        want = self.wanted[label]
        inputs_epsilon = precision.coarsest(self.stage.inputs.tensors)
        its_epsilon = max(precision.epsilon(got), precision.coarsest(self.stage.weights(player)))
        for side, value in ((answer, got), (self.expected, want)):
            if side.numbers and value.ndim == 0 and value.dtype in (torch.float64, torch.complex128):
                its_epsilon = max(its_epsilon, min(precision.of_number(value), inputs_epsilon or FP32))
        return max(precision.epsilon(want), min(its_epsilon, inputs_epsilon or 1.0))

    def _must_match(self, label: str, got: torch.Tensor) -> bool:
        """Say whether a part must be exact: it holds integers, only rearranges inputs, or has tolerance 0."""
        if self._tolerance is None and is_inexact(got) and is_inexact(self.wanted[label]):
            return accuracy.is_rearrangement(self.wanted[label], self.stage.inputs.tensors)
        return self._tolerance == 0 or not (is_inexact(got) and is_inexact(self.wanted[label]))

    def _floor(self, label: str) -> float:
        """Return the size that a part's errors near zero are held against."""
        before = self.stage.owned(self.baseline).get(label)
        sources = arrays.parts(before) if before is not None else self.stage.inputs.tensors
        return accuracy.floor(self.wanted[label], sources)

    def _declared_terms(self, label: str) -> float:
        """Return how many terms are summed for an element of the part, as far as the race's `flops` tell."""
        return min(MAX_TERMS, max(1.0, (self._flops or 0) / (2 * self.wanted[label].numel())))

    def _plain_allowance(self, label: str, got: torch.Tensor, epsilon: float) -> Allowance:
        """Return how far a part may be off without any evidence from further calls."""
        if self._must_match(label, got):
            return Allowance()
        if self._tolerance is not None:
            return Allowance(self._tolerance, accuracy.root_mean_square(self.wanted[label]))
        terms = self._declared_terms(label) if self.wanted[label].numel() >= accuracy.FEW else 1
        return Allowance(rounding(epsilon, terms), self._floor(label))

    def _by_evidence(
        self, player: Player, doubtful: dict[str, tuple[torch.Tensor, Difference]], epsilons: dict[str, float]
    ) -> Verdict:
        """Judge the parts that plain rounding does not explain, by how the baseline itself behaves."""
        verdict = Verdict()
        random = {}  # the epsilon of each part that is left to its statistics
        for label, (got, difference) in doubtful.items():
            are_integers = not (is_inexact(got) or is_inexact(self.wanted[label]))
            is_exact = self._must_match(label, got)
            # A part is open if evidence may excuse it.
            is_open = self._tolerance != 0 if are_integers else (self._tolerance is None and not is_exact)
            if is_open and self._wildness:
                return Verdict(f"{UNSTEADY}, by more than rounding explains: {self._wildness}; {KEEPS_STATE}")
            epsilon = epsilons[label]
            if is_open:
                epsilon = max(epsilon, self._sensitivity.precisions.get(label, 0))
            is_random = self._tolerance != 0 and label in self._chance.random_parts
            if is_open and are_integers and not is_random and self._could_be_ties(label, got, epsilon):
                verdict.notes.append(TIES)
                continue
            if is_open and not are_integers:
                difference = self._against_scatter(label, got, epsilon)
            if difference and is_random:
                random[label] = epsilon
            elif difference:
                rule = EXACTLY if is_exact else self._beyond_the_tolerance
                remarks = [UNSTEADY] if is_open and self._is_unsteady else []
                remarks += self._advice({name: part for name, (part, _) in doubtful.items()})
                return Verdict("; ".join([_placed(label, difference.describe(rule)), *remarks]))
            if is_open and self._is_unsteady:
                verdict.notes.append(UNSTEADY)
        if random:
            if player not in self._by_chance:
                self._by_chance[player] = self._chance.fault(player, random)
            return Verdict(self._by_chance[player], [BY_CHANCE])
        return verdict

    @property
    def _beyond_the_tolerance(self) -> str:
        return f"{BEYOND} of {self._tolerance:.1e}" if self._tolerance else BEYOND

    @cached_property
    def _is_unsteady(self) -> bool:
        """Whether the baseline's answer differs at all from call to call."""
        return any(scatter.peak.any() for scatter in self._sensitivity.repeated.values())

    @cached_property
    def _wildness(self) -> str | None:
        """The place, if any, where the baseline's repeats differ too much to be evidence.

        That comes of a data race, or of a hidden state.
        """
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
            want = self.wanted[label]
            scatter = self._sensitivity.repeated[label]
            if scatter.unstable is not None:
                count = int(scatter.unstable.sum())
                allowed = want.numel() / WILD_ONE_IN if self._sensitivity.sources else 0
                if count > allowed:
                    return f"in {label}, {count} of {want.numel()} elements differ"
                continue
            epsilon = max(precision.epsilon(want), self._sensitivity.precisions.get(label, 0), FP32)
            band_sizes = 2.0 ** (torch.arange(len(scatter.peak)).to(scatter.peak) - len(scatter.peak) // 2)
            if (scatter.peak > WILD_FACTOR * math.sqrt(epsilon) * (band_sizes + size)).any():
                return f"in {label}, elements differ by up to {float(scatter.peak.max()):.2g}"
        return None

    def _nudge_size(self, epsilon: float) -> float:
        """Return a nudge's relative size: enough to move the coarsest source, and at most bf16's epsilon."""
        return min(BF16, max(epsilon, precision.coarsest(self._sensitivity.sources)))

    def _terms(self, label: str, epsilon: float) -> torch.Tensor:
        """Return, by band, how many terms are summed for an element of the part."""
        want = self.wanted[label]
        terms = torch.full_like(self._sensitivity.repeated[label].peak, self._declared_terms(label))
        if not self._sensitivity.sources:  # nothing can be measured, so the shapes must do
            lengths = (max(tensor.shape, default=1) for tensor in self.stage.inputs.tensors)
            return terms.clamp(min=min(MAX_TERMS, max(lengths, default=1)))
        if epsilon > FP32:  # the errors of a sum in fp32 are lost in those of the result
            return terms
        return self._sensitivity.terms[label].maximum(terms if want.numel() >= accuracy.FEW else terms.sign())

    def _against_scatter(self, label: str, got: torch.Tensor, epsilon: float) -> Difference:
        """Compare a part of floats, allowing for how far repeats and nudges move the baseline's."""
        want = self.wanted[label]
        start = time.monotonic()
        terms = self._terms(label, epsilon)
        floor = self._floor(label)
        size = self._nudge_size(epsilon)
        repeated = self._sensitivity.repeated[label]
        # A more precise baseline shows none of the roundings on the way, nor does any show a sum's order.
        is_finer = max(precision.epsilon(want), self._sensitivity.precisions.get(label, 0)) < epsilon
        order = terms.sqrt() * min(epsilon, FP32) / epsilon * ORDER_SHARE / PEAK_MARGIN
        scale = order.clamp(min=FINER_MARGIN if is_finer else 1) * min(1, epsilon / size)
        for runs in RUNS:
            nudged = self._sensitivity.nudged(size, runs)[label]
            peak = PEAK_MARGIN * repeated.peak.maximum(scale * nudged.peak)
            peak = peak.clamp(min=CANCELLING * min(epsilon, FP32) * floor)
            mean = MEAN_MARGIN * repeated.mean.maximum(scale * nudged.mean)
            difference = accuracy.compare(got, want, Allowance(rounding(epsilon, terms), floor, peak, mean))
            too_many = max(HOPELESS_COUNT, difference.size / HOPELESS_ONE_IN)
            is_hopeless = runs > RUNS[0] and difference.wrong > too_many
            if not difference or is_hopeless or time.monotonic() - start > PATIENCE:
                break
        return difference

    def _could_be_ties(self, label: str, got: torch.Tensor, epsilon: float) -> bool:
        """Say whether ties could explain a part's differing integers.

        They could if those pick equal values, or if the baseline, nudged, changes the same elements, by as
        much and about as many.
        """
        want = self.wanted[label]
        start = time.monotonic()
        got = got.to(want.device)
        if ties.pick_equal_values(got, want, self.stage.inputs.tensors):
            return True
        size = self._nudge_size(epsilon)
        if size <= FP32:
            size *= TIE_NUDGE_FACTOR
        if not self._sensitivity.sources:
            return False
        for runs in RUNS:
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
        """Return a remark on a tolerance under which these parts would pass, if there is a useful one."""
        if not all(is_inexact(got) and is_inexact(self.wanted[label]) for label, got in parts.items()):
            return []
        least = max(
            accuracy.least_tolerance(got, self.wanted[label], accuracy.root_mean_square(self.wanted[label]))
            for label, got in parts.items()
        )
        if not 0 < least < MAX_ADVISED_TOLERANCE:
            return []
        # With room for other random inputs, and for the outputs that passed.
        least = 2 * max(least, 2 * precision.coarsest(self.wanted.values()))
        unit = 10 ** math.floor(math.log10(least))
        return [f"tolerance={math.ceil(least / unit) * unit:.0e} would pass"]
