"""Catch contenders whose answers pass, but that do not do the work."""

import time
from collections.abc import Sequence

import torch

from slowcase.racing.checking import accuracy, precision
from slowcase.racing.contender import Contender
from slowcase.racing.staging.stage import Player, Stage
from slowcase.timing import Clock

# A contender caches its answers if its first call on new values is this much slower than its second,
# and stays so in every one of the further trials.
MEMO_FACTOR = 4
MEMO_MARGIN_NS = 100_000
MEMO_TRIALS = 11
PAUSE_SECONDS = 0.001  # on a busy host, renewing can use up this thread's turn just before the call
MAX_INPUTS = 4  # that are renewed alone, to see whether a contender ignores them
DRAWS = 16  # of each such input
# The baseline's answer clearly varies if it takes this many values, which spread over this many epsilons.
LEAST_ANSWERS = 3
LEAST_SPREAD = 1.1


def catch_memos(contenders: Sequence[Contender], stage: Stage, clock: Clock, changed_inputs: str) -> None:
    """Disqualify each contender that caches its answers by value.

    Such an answer is always right, but slow each time that the values are new. `changed_inputs` is the reason
    to give a contender that writes to its inputs meanwhile.
    """

    def slow_at_first(contender: Contender) -> bool:
        first, second = (clock.wall(contender, stage.reset).end_to_end for _ in range(2))
        if stage.repair():
            contender.disqualify("wrong", changed_inputs)
        return first > MEMO_FACTOR * second + MEMO_MARGIN_NS

    suspects = [contender for contender in contenders if contender.ok and slow_at_first(contender)]
    for _ in range(MEMO_TRIALS):
        if suspects:
            stage.renew()
            time.sleep(PAUSE_SECONDS)
            suspects = [contender for contender in suspects if slow_at_first(contender)]
    for contender in suspects:
        contender.disqualify("wrong", "a cached answer: it is fast only on values that it has seen before")


def _numbers(stage: Stage, player: Player) -> tuple[tuple[float, ...], float]:
    """Call the player, and return all the numbers of its small answer, and their epsilon."""
    stage.reset()
    answer = stage.answer(player, player.call(*stage.args))
    parts = answer.parts.values()
    numbers = [precision.of_number(answer.returned[path]) for path in answer.numbers]
    values = tuple(value for part in parts for value in accuracy.widen(part).abs().reshape(-1).tolist())
    return values, max([precision.coarsest(parts), *numbers])


def _clearly_vary(answers: set[tuple[float, ...]], epsilon: float) -> bool:
    if len(answers) < LEAST_ANSWERS or len({len(answer) for answer in answers}) > 1:
        return False
    table = torch.tensor(list(answers), dtype=torch.float64, device="cpu")
    return bool((table.amax(0) - table.amin(0) > LEAST_SPREAD * epsilon * table.amax(0)).any())


def catch_ignored_inputs(contenders: Sequence[Contender], stage: Stage, baseline: Player) -> None:
    """Disqualify each contender whose small answer stays the same while the baseline's moves with an input.

    A mean over much data can lie within a rounding error of a constant. But it moves with each input.
    """
    for label in list(stage.inputs.arrays)[:MAX_INPUTS]:
        suspects = {
            contender: _numbers(stage, contender.player)
            for contender in contenders
            if contender.ok and contender.player is not baseline
        }
        seen = set()
        epsilon = 0.0
        for _ in range(DRAWS):
            if not suspects or not stage.renew_one(label):
                break
            try:
                values, epsilon = _numbers(stage, baseline)
                suspects = {
                    contender: before
                    for contender, before in suspects.items()
                    if _numbers(stage, contender.player) == before
                }
            except Exception:  # the inputs of two draws do not go together
                return
            seen.add(values)
        for contender, (_, its_epsilon) in suspects.items():
            inputs_epsilon = precision.coarsest(stage.inputs.tensors) or its_epsilon
            if _clearly_vary(seen, max(epsilon, min(its_epsilon, inputs_epsilon))):
                contender.disqualify(
                    "wrong", f"it ignores {label}: the baseline's answer moves with that alone"
                )
