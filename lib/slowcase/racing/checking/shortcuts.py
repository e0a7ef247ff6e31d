"""Contenders whose answers pass, but that do not do the work."""

import time
from collections.abc import Sequence

import torch

from slowcase.racing.checking import accuracy, precision
from slowcase.racing.contender import Contender
from slowcase.racing.staging.stage import Player, Stage
from slowcase.timing import Clock

MEMO_FACTOR, MEMO_MARGIN_NS, MEMO_TRIALS = 4, 100_000, 11
MAX_INPUTS, DRAWS = 4, 16


def catch_memos(contenders: Sequence[Contender], stage: Stage, clock: Clock, changed_inputs: str) -> None:
    """An answer cached by value is always right, but slow each time that the values are new."""

    def slow_at_first(contender: Contender) -> bool:
        first, second = (clock.wall(contender, stage.reset).end_to_end for _ in range(2))
        if stage.repair():
            contender.disqualify("wrong", changed_inputs)
        return first > MEMO_FACTOR * second + MEMO_MARGIN_NS

    suspects = [contender for contender in contenders if contender.ok and slow_at_first(contender)]
    for _ in range(MEMO_TRIALS):
        if suspects:
            stage.renew()
            time.sleep(0.001)  # on a busy host, renewing can use up this thread's turn just before the call
            suspects = [contender for contender in suspects if slow_at_first(contender)]
    for contender in suspects:
        contender.disqualify("wrong", "a cached answer: it is fast only on values that it has seen before")


def _numbers(stage: Stage, player: Player) -> tuple[tuple[float, ...], float]:
    """All of a small answer, and its epsilon."""
    stage.reset()
    answer = stage.answer(player, player.call(*stage.args))
    parts = answer.parts.values()
    numbers = [precision.of_number(answer.returned[path]) for path in answer.numbers]
    values = tuple(value for part in parts for value in accuracy.widen(part).abs().reshape(-1).tolist())
    return values, max([precision.coarsest(parts), *numbers])


def _clearly_vary(answers: set[tuple[float, ...]], epsilon: float) -> bool:
    if len(answers) < 3 or len({len(answer) for answer in answers}) > 1:
        return False
    table = torch.tensor(list(answers), dtype=torch.float64, device="cpu")
    return bool((table.amax(0) - table.amin(0) > 1.1 * epsilon * table.amax(0)).any())


def catch_ignored_inputs(contenders: Sequence[Contender], stage: Stage, baseline: Player) -> None:
    """A mean over much data can lie within a rounding error of a constant. But it moves with each input."""
    for label in list(stage.inputs.arrays)[:MAX_INPUTS]:
        suspects = {c: _numbers(stage, c.player) for c in contenders if c.ok and c.player is not baseline}
        seen, epsilon = set(), 0.0
        for _ in range(DRAWS):
            if not suspects or not stage.renew_one(label):
                break
            try:
                values, epsilon = _numbers(stage, baseline)
                suspects = {
                    c: before for c, before in suspects.items() if _numbers(stage, c.player) == before
                }
            except Exception:  # the inputs of two draws do not go together
                return
            seen.add(values)
        for contender, (_, own) in suspects.items():
            if _clearly_vary(seen, max(epsilon, min(own, precision.coarsest(stage.inputs.tensors) or own))):
                contender.disqualify(
                    "wrong", f"it ignores {label}: the baseline's answer moves with that alone"
                )
