"""The section of a page that sets a run beside the other recordings of its notebook."""

from collections.abc import Sequence
from typing import Any

from markupsafe import Markup

from slowcase import markup
from slowcase.site import pages
from slowcase.site.summaries import Summary, mean_times, microseconds


def _times(race: dict[str, Any], runs: Sequence[Summary]) -> list[list[Any]]:
    """Return a row for each contender in the race, with its mean time in each run.

    A race with other arguments or parameters did other work, and is left out.
    """
    same = {
        run.name: other["times"]
        for run in runs
        for other in run.races
        if (other["name"], other["arguments"]) == (race["name"], race["arguments"])
    }
    cases, means = mean_times(list(same.values()))
    if len(same) < 2 or not cases:
        return [[race["name"], "no work in common", 0, *[""] * len(runs)]]
    by_run = dict(zip(same, means, strict=True))
    return [
        [race["name"], name, cases, *(microseconds(by_run.get(run.name, {}).get(name)) for run in runs)]
        for name in dict.fromkeys(name for mean in means for name in mean)
    ]


def _verdicts(claim: str, runs: Sequence[Summary]) -> list[str]:
    """Return a claim's row: its heading, its text, and each run's verdict, linked to that run's page."""
    heading = next((run.sections[claim] for run in runs if claim in run.sections), "")
    row = [heading, claim]
    for run in runs:
        if claim in run.claims:
            row.append(pages.link(run, markup.verdict(run.claims[claim]), claim))
        else:
            row.append("Not reached")
    return row


def _facts(runs: Sequence[Summary]) -> list[list[str]]:
    """Return a row for the machine, for the date, and for each other fact in which the runs differ."""
    rows = []
    for fact in dict.fromkeys(fact for run in runs for fact in run.facts):
        values = [run.facts.get(fact, "") for run in runs]
        if len(set(values)) > 1 or fact in ("machine", "date"):
            rows.append([fact, *values])
    return rows


def section(runs: Sequence[Summary]) -> Markup:
    """Return the HTML that sets the first run beside the others. It is empty if there are no others."""
    if len(runs) < 2:
        return Markup()
    names = [f"{runs[0].label} (this page)" if runs[0].label else "this run"]
    names += [pages.link(run, str(run.label)) for run in runs[1:]]
    figures = [
        [measure, *(run.figures.get(measure, "") for run in runs)]
        for measure in dict.fromkeys(measure for run in runs for measure in run.figures)
    ]
    differing = []
    agreeing = []
    for claim in dict.fromkeys(claim for run in runs for claim in run.claims):
        verdicts = {run.claims.get(claim, "") for run in runs}
        if len(verdicts) > 1:
            differing.append(_verdicts(claim, runs))
        else:
            agreeing.append(_verdicts(claim, runs))
    html = pages.render(
        "across.html",
        names=names,
        facts=_facts(runs),
        figures=figures,
        differing=differing,
        agreeing=agreeing,
        times=[row for race in runs[0].races for row in _times(race, runs)],
        failed=[run for run in runs[1:] if run.problem],
    )
    return Markup(html)
