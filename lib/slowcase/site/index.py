"""The front page, which lists every run in the folder, and the links from each page to the others."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from filelock import Timeout

from slowcase.files import discard_drafts, read_json, write_atomically
from slowcase.site import pages
from slowcase.site.summaries import Summary

SUMMARIES = ".summaries"


def listed(out: Path) -> list[Summary]:
    """Return the summary of each run in the folder, but for those whose page has been deleted."""
    summaries = []
    for path in sorted((out / SUMMARIES).glob("[!.]*.json")):
        with suppress(TypeError):  # damaged
            summaries.append(Summary(**read_json(path)))
    return [run for run in summaries if not run.has_page or (out / f"{run.name}.html").exists()]


def _link_up(out: Path, summaries: Sequence[Summary]) -> None:
    """Give each page its links to the run's other recordings, and to the other runs."""
    for place, run in enumerate(summaries):
        footer = pages.render("links.html", following=[*summaries[place + 1 :], *summaries[:place]])
        for page in (run.name, *run.others.values()):
            # A page that is being run gets its links when that run ends.
            with suppress(Timeout, FileNotFoundError), pages.lock(out, page).acquire(timeout=0):
                pages.set_links(out / f"{page}.html", pages.render("runs.html", main=run, page=page), footer)


def add(out: Path, summary: Summary) -> None:
    """Enter a run in the index, or replace its entry, and bring every page's links up to date."""
    entry = out / SUMMARIES / f"{summary.name}.json"
    page = out / "index.html"
    with pages.lock(out, "index"):
        discard_drafts(entry, page)
        write_atomically(entry, json.dumps(vars(replace(summary, races=[], recorded=None))))
        summaries = listed(out)
        previous = {run.name: pages.last_complete(out, run) for run in summaries if run.problem}
        write_atomically(
            page,
            pages.render("index.html", title="slowcase", pages=summaries, previous=previous, link=pages.link),
        )
        _link_up(out, [run for run in summaries if run.has_page])
