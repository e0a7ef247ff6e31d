"""Offer `patch()` to slowcase as a remedy, through an entry point.

A remedy is plain data, so this module imports neither slowcase nor torch.
"""

from typing import Any, Protocol

# The kinds of finding that our kernels can cure.
CURED_KINDS = frozenset({"lost alignment", "layout conversions", "uncoalesced access"})
MOSTLY_IDLE = 0.5  # of a step, at which faster kernels win nothing

LINES = """\
from slowcase_kernels import patch
unpatched_step = step
def step():
    with patch():
        return unpatched_step()"""
SETUP = "import slowcase_kernels\nslowcase_kernels.patch()"


class ProfiledStep(Protocol):
    """What slowcase tells a remedy about the step that it has profiled."""

    @property
    def on_gpu(self) -> bool:
        """Whether the step ran on a GPU."""

    @property
    def operators(self) -> set[str]:
        """The names of its operators, such as "aten::cat"."""

    @property
    def kinds(self) -> set[str]:
        """The kinds of its findings, such as "lost alignment"."""

    @property
    def idle_share(self) -> float:
        """The share of its time in which the GPU waits for the host."""


def applies(step: ProfiledStep) -> bool:
    """Say whether `patch()` is worth a race: for a finding that it cures, or a cat on a busy GPU."""
    has_a_cat = "aten::cat" in step.operators and step.idle_share < MOSTLY_IDLE
    return step.on_gpu and (has_a_cat or not CURED_KINDS.isdisjoint(step.kinds))


PATCH: dict[str, Any] = {"name": "patch()", "lines": LINES, "setup": SETUP, "applies": applies}
