"""One table and one figure across a sweep's runs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from markupsafe import Markup

from slowcase.files import digest
from slowcase.model.measurements import describe
from slowcase.site import pages
from slowcase.site.outline import Outline
from slowcase.site.summaries import Summary, mean_times, microseconds

MAX_LINES = 12  # in the figure


def _status(run: Summary) -> str:
    if run.failure:
        return f"failed: {run.failure}"
    if run.stale:
        return "replayed from a stale recording"
    return "done, with a warning" if run.warnings else "done"


def _shown(value: Any) -> Any:
    """Return a swept value as the table shows it: a list loses its brackets."""
    if isinstance(value, list | tuple) and value:
        return value[0] if len(value) == 1 else ", ".join(map(str, value))
    return value


class Sweep:
    """The overview of a sweep, which grows as its runs end. Times come from the first race of each run.

    `fixed` has the parameters that all the runs share, and `points` the swept values, by page.
    """

    def __init__(
        self, notebook: str, file: str, fixed: dict[str, Any], points: Mapping[str, dict[str, Any]]
    ) -> None:
        self._notebook = notebook
        self._file = file
        self._fixed = fixed
        self._points = {
            page: {axis: _shown(value) for axis, value in point.items()} for page, point in points.items()
        }
        self._axes = list(dict.fromkeys(axis for point in points.values() for axis in point))
        self._runs: dict[str, Summary] = {}
        self._times: dict[str, tuple[int, dict[str, float]]] = {}  # by page, as `mean_times` gives
        self._races: dict[str, None] = {}  # their names, as an ordered set

    def add(self, run: Summary) -> None:
        """Enter a run that has ended."""
        self._runs[run.name] = replace(run, races=[], answer="")
        if run.races and not run.failure:
            self._races[run.races[0]["name"]] = None
            cases, (means,) = mean_times([run.races[0]["times"]])
            self._times[run.name] = cases, means

    def _columns(self) -> dict[str, dict[str, Any]]:
        """Return each column's cells, by page. A column with nothing in it is left out."""
        runs = self._runs.items()
        columns: dict[str, dict[str, Any]] = {
            "status": {page: pages.link(run, _status(run)) for page, run in runs},
            "claims that hold": {page: run.claims_held for page, run in runs},
            "machine": {page: run.facts.get("machine") for page, run in runs},
            "cases": {page: cases for page, (cases, _) in self._times.items()},
        }
        for page, (_, means) in self._times.items():
            for name, mean in means.items():
                columns.setdefault(f"{name} (µs)", {})[page] = microseconds(mean)
        columns["run (s)"] = {page: f"{run.seconds:.1f}" for page, run in runs if run.has_page}
        if len(set(filter(None, columns["machine"].values()))) < 2:
            del columns["machine"]
        columns["status"] = dict.fromkeys(self._points, "not run") | columns["status"]
        return {title: cells for title, cells in columns.items() if any(cells.values())}

    def _figure(self, caption: str) -> Markup:
        """Plot the contenders' times over the sweep, or the notebook's own time if it has no race."""
        import pandas as pd

        from slowcase import plots

        done = {page: run for page, run in self._runs.items() if not run.failure}
        if self._times:
            values = {page: means for page, (_, means) in self._times.items()}
        else:
            values = {page: {self._notebook: run.seconds} for page, run in done.items()}
        if not any(values.values()):
            return Markup()
        has_several_machines = len({run.facts.get("machine") for run in done.values()}) > 1
        rows = [
            {f"{axis} ": point.get(axis, "default") for axis in self._axes}  # so that none clashes with ours
            | ({"machine": done[page].facts.get("machine")} if has_several_machines else {})
            | {"contender": name, "value": value}
            for page, point in self._points.items()
            for name, value in values.get(page, {}).items()
        ]
        unit = plots.LABELS["time_us"] if self._times else "the notebook's running time (s)"
        figure = plots.sweep(pd.DataFrame(rows), unit, MAX_LINES)
        return Markup(plots.image(figure, f"{unit} for each run of the sweep.", caption))

    def summary(self) -> Summary:
        """Return the sweep's entry for the index, which holds the table and the figure."""
        columns = self._columns()
        rows = [
            [
                *(point.get(axis, "default") for axis in self._axes),
                *(cells.get(page, "") for cells in columns.values()),
            ]
            for page, point in self._points.items()
        ]
        origins = dict.fromkeys(run.provenance.partition(" Resumed")[0] for run in self._runs.values())
        caption = " ".join(filter(None, origins))
        html = pages.render(
            "sweep.html",
            done=sum(not run.failure for run in self._runs.values()),
            failed=sum(bool(run.failure) for run in self._runs.values()),
            race=" or ".join(self._races),
            figure=self._figure(caption),
            head=[*self._axes, *columns],
            rows=rows,
        )
        name = f"{self._notebook}--{self._file}--{digest(self._fixed)[:8]}"
        title = f"{self._notebook}, swept over {self._file}"
        if self._fixed:
            title += f", with {describe(self._fixed)}"
        return Summary(name, title, provenance=caption, answer=Outline(name).add(html), has_page=False)
