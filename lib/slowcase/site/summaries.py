"""What is known of a run without opening its page."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nbformat import NotebookNode

from slowcase.errors import counted
from slowcase.lab.protocol import Journal, Times

WHOLE_MICROSECONDS_FROM = 1000


@dataclass
class Run:
    """A notebook as it was executed, with what its labs told the command."""

    notebook: NotebookNode
    journal: Journal
    problem: str | None  # None if every cell ran
    stopped_at: int  # the index of the last cell that was started
    lost: list[str] = field(default_factory=list)  # a sentence for each case that ended a process


@dataclass
class Summary:
    """What the index and the comparisons show of a run. It is saved as JSON under these fields' names."""

    name: str  # the page's name, without .html
    title: str
    problem: str | None = None  # why not every cell ran
    lost: list[str] = field(default_factory=list)  # a sentence for each case that crashed or hung
    warnings: list[str] = field(default_factory=list)
    seconds: float = 0
    provenance: str = ""
    label: str | None = None  # of its recording
    stale: bool = False
    facts: dict[str, str] = field(default_factory=dict)
    finding: dict[str, str] = field(default_factory=dict)
    claims: dict[str, bool | None] = field(default_factory=dict)
    sections: dict[str, str] = field(default_factory=dict)  # the heading that each claim stands under
    figures: dict[str, str] = field(default_factory=dict)
    others: dict[str, str] = field(default_factory=dict)  # the page of each other recording, by its label
    races: list[dict[str, Any]] = field(default_factory=list)  # as in the journal
    answer: str = ""  # HTML
    has_page: bool = True
    kept: bool = False  # from an earlier command
    recorded: str | None = None  # the file

    @property
    def failure(self) -> str | None:
        """Why the run counts as failed, or None if it does not."""
        return self.problem or (f"{counted(len(self.lost), 'case')} crashed or hung" if self.lost else None)

    @property
    def claims_held(self) -> str:
        """How many of the claims that apply hold, as in "3 of 4". It is empty if none applies."""
        verdicts = [holds for holds in self.claims.values() if holds is not None]
        return f"{sum(verdicts)} of {len(verdicts)}" if verdicts else ""


def mean_times(races: Sequence[Times]) -> tuple[int, list[dict[str, float]]]:
    """Return how many cases all the races have, and each race's geometric means over them, by contender.

    A contender that lacks a time in one of them has no mean, since that would be of other cases.
    """
    shared = [case for case in races[0] if all(any(race.get(case, {}).values()) for race in races)]
    means = []
    for race in races:
        names = dict.fromkeys(name for case in shared for name in race[case])
        series = {name: [race[case].get(name) or 0 for case in shared] for name in names}
        means.append({name: statistics.geometric_mean(times) for name, times in series.items() if all(times)})
    return len(shared), means


def microseconds(time: float | None) -> str:
    """Format a time for a table's cell, which is empty if there is none."""
    if time is None:
        return ""
    return f"{time:.0f}" if time >= WHOLE_MICROSECONDS_FROM else f"{time:.2f}"
