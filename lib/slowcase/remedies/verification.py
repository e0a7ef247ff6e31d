"""What `verify` found."""

import math
import statistics
from html import escape
from typing import Any

import pandas as pd

from slowcase.model.measurements import Entry
from slowcase.results import ratios

COLUMNS = ["remedy", "status", "predicted", "measured", "low", "high", "verdict", "wall_us", "once_s"]
COLUMNS += ["lowers_precision", "error", "reason", "lines"]
SHOWN = ["remedy", "predicted", "measured", "low", "high", "verdict", "once_s"]


def _unraced(status: str, reason: str) -> dict[str, str]:
    return {"status": status, "verdict": status, "reason": reason}


def _row(trial: dict[str, Any]) -> dict[str, Any]:
    row = {
        key: math.nan if trial.get(key) is None else trial[key] for key in ("predicted", "once_s", "error")
    }
    row |= {key: trial[key] for key in ("remedy", "lines", "lowers_precision")}
    if "failure" in trial:
        return row | _unraced("failed", trial["failure"])
    step, remedy = (Entry(**entry) for entry in trial["entries"].values())
    if step.status != "ok":
        return row | _unraced("failed", f"the step itself cannot be checked: {step.reason}")
    if remedy.status != "ok":
        return row | _unraced(remedy.status, remedy.reason)
    gain = ratios.ratio(step, remedy, "end_to_end")
    found = {"measured": gain.ratio, "low": gain.low, "high": gain.high, "verdict": gain.verdict}
    return (
        row
        | found
        | {
            "status": "ok",
            "reason": "; ".join(remedy.notes),
            "wall_us": statistics.median(remedy.end_to_end_ns) / 1e3,
        }
    )


class Verification:
    """`table` has a row for each remedy, best first. `predicted` and `measured` are speed-ups."""

    def __init__(self, trials: list[dict[str, Any]]) -> None:
        table = pd.DataFrame(map(_row, trials), columns=COLUMNS).astype(
            {"lowers_precision": bool, "measured": float}
        )
        # A combination runs after its parts, and finds done what they compiled or tuned.
        once_s = dict(zip(table.remedy, table.once_s.fillna(0), strict=True))
        dearest_part = table.remedy.map(lambda name: max(once_s.get(part, 0) for part in name.split(" + ")))
        table["once_s"] = table.once_s.clip(lower=dearest_part)
        # Recordings from before this was stored compared only the step's returned value.
        self._steps_checked = max((trial.get("steps_checked", 0) for trial in trials), default=0)
        self.table = table.sort_values(
            ["lowers_precision", "measured"], ascending=[True, False], ignore_index=True
        )

    @property
    def best(self) -> Any:
        """The row of the fastest remedy at equal precision. None if none is clearly faster than the step."""
        helped = self.table[(self.table.verdict == "faster") & ~self.table.lowers_precision]
        return helped.iloc[0] if len(helped) else None

    def _sections(self) -> list[tuple[str, pd.DataFrame | str]]:
        table, best = self.table, self.best
        ran, sections = table[table.status == "ok"], list[tuple[str, pd.DataFrame | str]]()
        at_equal_precision = table[~table.lowers_precision]
        failed = at_equal_precision[at_equal_precision.status.isin(["failed", "skipped"])]
        if len(failed) == len(at_equal_precision):
            sections.append(("Nothing could be checked at equal precision, so a remedy may yet help.", ""))
        elif best is None:
            unknown = (
                f", but {len(failed)} of {len(at_equal_precision)} could not be checked"
                if len(failed)
                else ""
            )
            sections.append((f"No remedy is clearly faster at equal precision{unknown}.", ""))
        else:
            gain = f"{best.measured:.2f}x ({best.low:.2f} to {best.high:.2f} end to end)"
            sections.append((f"The best at equal precision is {best.remedy}: {gain}.", best.lines))
        if len(exact := ran[~ran.lowers_precision]):
            checked = "Checked only by the step's returned value"
            if self._steps_checked:
                checked = f"Checked over {self._steps_checked} steps, with their weights and optimizers"
            sections.append((f"{checked}, and timed by the wall clock:", exact[SHOWN]))
        if len(lossy := ran[ran.lowers_precision]):
            errors = lossy.error.map("{:.1e}".format)
            sections.append(
                (
                    "With less precision, and so unchecked but for the relative error:",
                    lossy[SHOWN].assign(error=errors),
                )
            )
        for (status, reason), rows in table[table.reason != ""].groupby(["status", "reason"], sort=False):
            sections.append((f"{', '.join(rows.remedy)}: {status}, {reason}", ""))
        return sections

    def __repr__(self) -> str:
        def text(part: Any) -> str:
            return (
                part
                if isinstance(part, str)
                else part.to_string(index=False, float_format="{:.2f}".format, na_rep="")
            )

        return "\n\n".join(f"{title}\n{text(part)}".strip() for title, part in self._sections())

    def _repr_html_(self) -> str:
        def html(part: Any) -> str:
            if isinstance(part, str):
                return part and f"<pre>{escape(part)}</pre>"
            return str(part.to_html(index=False, float_format="{:.2f}".format, na_rep="", border=0))

        return "".join(f"<p>{escape(title)}</p>{html(part)}" for title, part in self._sections())
