"""Which of a profiled step's kernels are worth looking into, and what to say where that was not possible."""

from slowcase.explaining import pairs, ranking
from slowcase.model.kernels import Kernel
from slowcase.model.step import Step

NAME_LENGTH = 40


def suspects(step: Step) -> list[Kernel]:
    """Return those of the longest kernels that lose enough time for a finding."""
    least_us = ranking.LEAST_SHARE_OF_A_STEP * ranking.yardstick_for_work_us(step)
    longest = step.kernels[: pairs.MOST_PAIRS]
    return [kernel for kernel in longest if kernel.us - pairs.reachable_us(step, kernel) >= least_us]


def notes(step: Step) -> list[str]:
    """Say why a kernel's accesses were not counted, unless its operator's cost model speaks for it."""
    modelled = {name for operation in step.operations if operation.family for name in operation.kernels}
    return [
        f"The accesses of {kernel.name[:NAME_LENGTH]} were not measured, since {kernel.unmeasured}."
        for kernel in step.kernels
        if kernel.unmeasured and kernel.name not in modelled
    ]
