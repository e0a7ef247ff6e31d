"""A run beside the other recordings of its notebook."""

from collections.abc import Sequence
from typing import Any

from markupsafe import Markup

from slowcase import markup
from slowcase.site import pages
from slowcase.site.summaries import Summary, mean_times, microseconds


def _times(race: dict[str, Any], runs: Sequence[Summary]) -> list[list[Any]]:
    """A row for each contender. A race with other arguments or parameters did other work, and is left out."""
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
    """Each links to where its page shows it."""
    heading = next((run.sections[claim] for run in runs if claim in run.sections), "")
    return [
        heading,
        claim,
        *(
            pages.link(run, markup.VERDICTS[run.claims[claim]], claim)
            if claim in run.claims
            else "Not reached"
            for run in runs
        ),
    ]


def section(runs: Sequence[Summary]) -> Markup:
    """The first run beside the others. Empty if there are none."""
    if len(runs) < 2:
        return Markup()
    names = [f"{runs[0].label} (this page)" if runs[0].label else "this run"]
    names += [pages.link(run, str(run.label)) for run in runs[1:]]
    facts = [
        [fact, *values]
        for fact in dict.fromkeys(fact for run in runs for fact in run.facts)
        if len(set(values := [run.facts.get(fact, "") for run in runs])) > 1 or fact in ("machine", "date")
    ]
    figures = [
        [measure, *(run.figures.get(measure, "") for run in runs)]
        for measure in dict.fromkeys(measure for run in runs for measure in run.figures)
    ]
    differing, agreeing = list[list[str]](), list[list[str]]()
    for claim in dict.fromkeys(claim for run in runs for claim in run.claims):
        verdicts = {run.claims.get(claim, "") for run in runs}
        (differing if len(verdicts) > 1 else agreeing).append(_verdicts(claim, runs))
    html = pages.render(
        "across.html",
        names=names,
        facts=facts,
        figures=figures,
        differing=differing,
        agreeing=agreeing,
        times=[row for race in runs[0].races for row in _times(race, runs)],
        failed=[run for run in runs[1:] if run.problem],
    )
    return Markup(html)
