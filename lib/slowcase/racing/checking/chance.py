"""Compare two calls that draw different random numbers, by their answers' statistics over many seeds."""

from collections.abc import Mapping
from functools import cached_property

import torch

from slowcase.racing.checking import accuracy
from slowcase.racing.staging.answers import Answer
from slowcase.racing.staging.stage import Player, Stage

SEEDS = 16
FIRST_BASELINE_SEED = 1001
FIRST_CONTENDER_SEED = 2001
STANDARD_ERRORS = 6  # by which a statistic may differ
LEAST_ROUNDING = 1e-4  # by which it may differ besides, relative to the elements' size
ENOUGH_FOR_ONE_SEED = 4096  # elements
STATISTICS = ("mean", "mean size", "distance from one of the baseline's answers", "share of zeros")
EFFECTS = "the gradients and the state"


class Chance:
    """A judge of random answers on one set of inputs. The baseline's samples are drawn once, when needed."""

    def __init__(self, stage: Stage, baseline: Player, expected: Answer) -> None:
        self._stage = stage
        self._baseline = baseline
        self._expected = expected

    def _samples(self, player: Player, first_seed: int) -> dict[str, torch.Tensor]:
        """Call the player with each seed, and return a row of sampled values for each, by part.

        A part whose rows differ in length is left out.
        """
        rows: dict[str, list[torch.Tensor]] = {}
        for seed in range(first_seed, first_seed + SEEDS):
            self._stage.reset()
            self._stage.random.seed(seed)
            answer = self._stage.answer(player, player.call(*self._stage.args))
            for label, part in answer.lined_up(self._expected).items():
                rows.setdefault(label, []).append(_real(part))
        self._stage.reset()
        return {
            label: torch.stack(part_rows)
            for label, part_rows in rows.items()
            if len({len(row) for row in part_rows}) == 1
        }

    @cached_property
    def _theirs(self) -> dict[str, torch.Tensor]:
        return self._samples(self._baseline, FIRST_BASELINE_SEED)

    @cached_property
    def random_parts(self) -> set[str]:
        """The labels of the parts of the baseline's answer that depend on the seed."""
        if not self._expected.is_random:
            return set()
        return {label for label, rows in self._theirs.items() if (rows != rows[0]).any()}

    def fault(self, player: Player, rounding: Mapping[str, float]) -> str | None:
        """Say how the player's statistics differ from the baseline's, or return None if they do not.

        Only the parts that `rounding` gives an epsilon for are compared.
        """
        ours = self._samples(player, FIRST_CONTENDER_SEED)
        wanted = self._expected.parts
        # Effects are pooled: some, such as the gradient of a key's bias, are nothing but rounding errors.
        groups: dict[str, list[str]] = {}
        for label in rounding:
            if label not in ours or ours[label].shape != self._theirs[label].shape:
                return f"in {label}, the shape depends on the seed"
            is_effect = label in self._expected.effects and label not in self._expected.inplace
            groups.setdefault(EFFECTS if is_effect else label, []).append(label)
        for name, labels in groups.items():
            our_rows = torch.cat([ours[label] for label in labels], 1)
            their_rows = torch.cat([self._theirs[label] for label in labels], 1)
            anchor = torch.cat([_real(wanted[label]) for label in labels])
            epsilon = max(rounding[label] for label in labels)
            if difference := _difference(our_rows, their_rows, anchor, epsilon):
                return f"in {name}, {difference}"
        return None


def _real(part: torch.Tensor) -> torch.Tensor:
    """Return a sample of the part as finite real numbers on the CPU."""
    values = accuracy.sample(part).cpu()
    return (values.abs() if values.is_complex() else values.clone()).nan_to_num(0, 0, 0)


def _statistics(rows: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
    """Return a row for each of the STATISTICS, with a column for each seed."""
    return torch.stack(
        [each.mean(1) for each in (rows, rows.abs(), (rows - anchor).abs(), (rows == 0).double())]
    )


def _difference(ours: torch.Tensor, theirs: torch.Tensor, anchor: torch.Tensor, epsilon: float) -> str | None:
    """Describe the first statistic that differs, if any does. `anchor` is one of the baseline's answers."""
    is_fixed = bool((ours == ours[0]).all())
    if is_fixed and len(anchor) < ENOUGH_FOR_ONE_SEED:
        return "the baseline draws random numbers, but this gives one answer for every seed"
    our_statistics, their_statistics = _statistics(ours, anchor), _statistics(theirs, anchor)
    their_weight = 1 / len(theirs)
    if is_fixed:  # its one answer may lie as far from the mean as any one of the baseline's
        their_weight += 1
    error = (our_statistics.var(1) / len(ours) + their_statistics.var(1) * their_weight).sqrt()
    size = float(anchor.abs().mean())
    allowed = STANDARD_ERRORS * error + max(epsilon, LEAST_ROUNDING) * error.new_tensor([size, size, size, 1])
    for name, got, want, limit in zip(
        STATISTICS, our_statistics.mean(1), their_statistics.mean(1), allowed, strict=True
    ):
        if abs(got - want) > limit:
            return f"over {SEEDS} seeds of the random numbers, the {name} is {got:.3g}, not {want:.3g}"
    return None
