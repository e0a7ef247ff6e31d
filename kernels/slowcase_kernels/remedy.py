"""Offer `patch()` to slowcase as a remedy, through an entry point.

A remedy is plain data, so this module imports neither slowcase nor torch.
"""

from typing import Any, Protocol

# The kinds of finding that our kernels can cure.
CURED_KINDS = frozenset({"lost alignment", "layout conversions", "uncoalesced access"})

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


def applies(step: ProfiledStep) -> bool:
    """Say whether `patch()` is worth a race: on a GPU, for a step with a cat or a finding that it cures."""
    return step.on_gpu and ("aten::cat" in step.operators or not CURED_KINDS.isdisjoint(step.kinds))


PATCH: dict[str, Any] = {"name": "patch()", "lines": LINES, "setup": SETUP, "applies": applies}
