"""A finished profile: its answer, its tables and its figures."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from slowcase.errors import UsageError
from slowcase.explaining import rules
from slowcase.explaining.finding import Finding, duration
from slowcase.model import step as reasons
from slowcase.model.step import COMMUNICATION, Operation, Step
from slowcase.model.trace import short_name
from slowcase.remedies.verification import Verification
from slowcase.tracing import work

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NO_MODEL = "no model"
UNEVEN = 1.25  # the mean step, over the usual one
COLUMNS = ["operator", "shapes", "module", "where", "backward", "calls", "total_us", "floor_us", "of_ceiling"]
COLUMNS += ["family", "bytes", "flops", "kernels"]


def _measured_now(what: str, measure: Callable[..., Any], **arguments: Any) -> Any:
    return measure(**arguments)


class Profile:
    """Times are in microseconds, and of one step."""

    def __init__(
        self,
        step: Step,
        function: Callable[[], Any] | None = None,
        stored: Callable[..., Any] = _measured_now,
        caption: str = "",
    ) -> None:
        self._step, self._function, self._stored, self._caption = step, function, stored, caption
        self.wall_us, self.busy_us, self.startup_us = step.wall_us, step.busy_us, step.startup_us
        self.device, self.notes = step.device, step.notes
        self.findings: list[Finding] = rules.findings(step)

    @property
    def idle(self) -> dict[str, float]:
        """By reason, longest first. With `busy_us` they make `wall_us`."""
        found: dict[str, float] = defaultdict(float)
        for stall in self._step.stalls:
            found[reasons.SYNCHRONIZATION if stall.reason == reasons.UPLOAD else stall.reason] += stall.us
        return dict(sorted(found.items(), key=lambda item: -item[1]))

    @property
    def communication_us(self) -> float:
        return sum(operation.us for operation in self._step.operations if operation.family == COMMUNICATION)

    @cached_property
    def _floors(self) -> list[tuple[Operation, float | None]]:
        return [(o, self._step.floor_us(o)) for o in self._step.operations if o.family != COMMUNICATION]

    @property
    def floor_us(self) -> float | None:
        """With no idle time or communication. An operator with no model counts as it is."""
        if not any(floor for _, floor in self._floors):
            return None
        return min(self.busy_us, sum(floor or operation.us for operation, floor in self._floors))

    @property
    def operators(self) -> pd.DataFrame:
        """A row for each operator, set of shapes and place, longest first."""
        rows = []
        for o in self._step.operations:
            floor = self._step.floor_us(o) or math.nan
            times = o.calls, o.us, floor, floor / (o.us or math.nan)
            model = (o.family, o.bytes, o.flops) if o.family else (NO_MODEL, math.nan, math.nan)
            rows.append(
                (
                    o.name,
                    work.shapes(o.arguments),
                    o.module,
                    o.where,
                    o.backward,
                    *times,
                    *model,
                    "; ".join(o.kernels),
                )
            )
        return pd.DataFrame(rows, columns=COLUMNS)

    @property
    def kernels(self) -> pd.DataFrame:
        """A row for each kernel, copy or fill, longest first. On a CPU, for each operator."""
        total = sum(us for *_, us in self._step.kernels) or math.nan
        rows = [
            (name, count, us, us / count, us / total, short_name(name))
            for name, count, us in self._step.kernels
        ]
        return pd.DataFrame(rows, columns=["kernel", "count", "total_us", "mean_us", "share", "short_name"])

    def _where_it_goes(self) -> str:
        working = "the GPU is busy" if self._step.on_gpu else "torch's operators run"
        whole = "The trace spans" if self._step.host_is_traced else "A step takes"
        text = f"{whole} {duration(self.wall_us)} on {self.device}, "
        text += f"and {working} for {self.busy_us / self.wall_us:.0%} of it"
        if self.communication_us:
            text += f", with {duration(self.communication_us)} of communication"
        idle = [
            f"{reason} {us / self.wall_us:.0%}"
            for reason, us in self.idle.items()
            if us >= self.wall_us / 100
        ]
        text += f" (idle: {', '.join(idle)})" if idle else ""
        if (mean := self._step.mean_wall_us or 0) > UNEVEN * self.wall_us:
            text += f"; but the mean is {duration(mean)}, and what only some steps do is not in this profile"
        return f"{text}."

    def _how_fast(self) -> str:
        if self.floor_us is None or not self._step.ceilings:
            return "How fast it could be is not known, since no operator has a floor."
        text = f"With no idle time and each operator at its ceiling, it would take {duration(self.floor_us)}"
        if (unknown := sum(o.us for o, floor in self._floors if floor is None)) >= self.floor_us / 100:
            text += f", of which {duration(unknown)} has no model and counts as it is"
        return f"{text}."

    def _what_to_do(self) -> str:
        if not self.findings:
            return f"No rule finds {rules.LEAST_SHARE:.0%} of it to win."
        first = self.findings[0]
        place = f", at {first.where}" if first.where else ""
        text = f"The largest finding is {first.kind}{place}, which could win {duration(first.us)}"
        if self.floor_us and first.us > self.wall_us - self.floor_us:
            text += ", since its remedy also removes operators"
        return f"{text}."

    @property
    def answer(self) -> str:
        """Where the time goes, how fast it could be, what to do first, and whether the machine is busy."""
        sentences = [self._where_it_goes(), self._how_fast(), self._what_to_do()]
        if self._step.paused_us:
            share = self._step.paused_us / self.wall_us
            sentences.append(
                f"But the machine is busy: the step waited for a core for {share:.0%} of its time. That is "
                "in these figures, and no finding that it could explain is listed."
            )
        return " ".join(sentences)

    @property
    def _remarks(self) -> list[str]:
        remarks = (
            [f"Start-up, with the first step, took {duration(self.startup_us)}."] if self.startup_us else []
        )
        if ceilings := self._step.ceilings:
            rates = "".join(
                f", {rate:,.3g} TFLOP/s in {precision}" for precision, rate in ceilings.tflops.items()
            )
            remarks.append(f"The ceilings are {ceilings.origin}: {ceilings.gbs:,.0f} GB/s{rates}.")
        return remarks + self.notes

    def _ranked(self) -> list[list[str]]:
        return [
            [f"{f.kind}, up to {duration(f.us)}" + (f", at {f.where}" if f.where else ""), f.text, f.remedy]
            for f in self.findings
        ]

    def __repr__(self) -> str:
        ranked = [f"{number}. " + "\n   ".join(lines) for number, lines in enumerate(self._ranked())]
        return "\n".join([self.answer, "", *ranked, *([""] if ranked else []), *self._remarks])

    def _repr_html_(self) -> str:
        items = "".join(
            f"<li><strong>{escape(title)}</strong><br>{escape(text)}<br><em>{escape(remedy)}</em></li>"
            for title, text, remedy in self._ranked()
        )
        remarks = escape(" ".join(self._remarks))
        return f'<p>{escape(self.answer)}</p><ol start="0">{items}</ol><p><small>{remarks}</small></p>'

    def timeline(self) -> "Figure":
        """Where the wall time goes, and the step as it was traced."""
        from slowcase.profiling import figures

        return figures.timeline(self._step, self.idle, self._caption)

    def roofline(self) -> "Figure":
        """Each operator's rate, under the ceilings."""
        from slowcase.profiling import figures

        return figures.roofline(self._step, self._caption)

    def verify(
        self,
        more: Mapping[str, Callable[..., Any]] | None = None,
        *,
        only: Sequence[str] | None = None,
        budget: float = 1.0,
    ) -> Verification:
        """Race the remedies that need no edit of the source, alone and in the best combination.

        Args:
            more: Your own, by name: each is another step, or a function that makes one from the step.
            only: The names of the built-in remedies to try. By default all that apply.
            budget: Seconds of sampling for each race.
        """

        def measure(**_: Any) -> Any:
            if not self._function:
                raise UsageError("verify() must run the step, so it needs a profile of a function.")
            from slowcase.remedies import trials

            return trials.run(self._function, self._step, more or {}, only, budget)

        return Verification(self._stored("verify", measure, more=list(more or ()), only=only, budget=budget))

    def case(self, index: int, path: str | os.PathLike[str]) -> Path:
        """Write a notebook that reproduces the costliest operator of `findings[index]`."""
        from slowcase.profiling import reproducing

        usable = [number for number, finding in enumerate(self.findings) if reproducing.operation_of(finding)]
        if index not in [*usable, *(number - len(self.findings) for number in usable)]:
            listed = ", ".join(map(str, usable)) or "none"
            raise UsageError(
                f"There is no finding {index} about an operator with known shapes. Those that are: {listed}."
            )
        return reproducing.write(self.findings[index], self._step, self._function, Path(path))
