"""Show how far a race has got."""

import sys
from collections.abc import Iterator, Sequence
from html import escape
from typing import Any

from tqdm import tqdm

from slowcase.model.measurements import describe

QUIET_SECONDS = 2  # before a terminal's bar appears, and between its updates


def is_interactive() -> bool:
    """Say whether a person ran this cell. papermill has nobody to ask for input."""
    shell: Any = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel") and shell.kernel.get_parent()["content"].get("allow_stdin", False)


def with_progress(cases: Sequence[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield the cases, and show a progress bar in the notebook or on stderr meanwhile."""
    if not is_interactive():
        yield from tqdm(
            cases, unit="case", delay=QUIET_SECONDS, mininterval=QUIET_SECONDS, leave=False, file=sys.stderr
        )
        return
    from IPython.display import display

    line = display({"text/html": ""}, raw=True, display_id=True)  # JupyterLab paints stderr red
    try:
        for done, case in enumerate(cases):
            bar = f'<progress value="{done}" max="{len(cases)}"></progress>'
            line.update(
                {"text/html": f"{bar} {done + 1} of {len(cases)}: {escape(describe(case))}"}, raw=True
            )
            yield case
    finally:
        line.update({"text/html": ""}, raw=True)
