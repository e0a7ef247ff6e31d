"""Profile any program, by tracing its GPU work from inside."""

from slowcase.errors import MissingTool, UsageError
from slowcase.explaining.finding import duration
from slowcase.gpu import cards
from slowcase.model.step import Step
from slowcase.process import runner
from slowcase.profiling import looking_inside
from slowcase.racing.commands import Command, Failed, Run
from slowcase.tracing.places import Places
from slowcase.tracing.summary import summarize

TIMEOUT = 3600  # seconds, for a command whose files are protected
NO_OPERATORS = "A command's kernels come with no operators or shapes, so they have no floors."
TRACED = "Tracing slowed the host a little, so the wall time and the idle time are upper bounds."


def _traced(line: str, timeout: float | None, keep_writes: bool) -> tuple[Run, str]:
    """Return one traced run, and a note on what became of its writes."""
    if keep_writes:
        return Command(line, timeout).traced(), runner.kept_note("command")
    try:
        return Command(line, timeout or TIMEOUT).traced(is_protected=True), runner.discarded_note("command")
    except runner.CannotProtect as error:
        runner.warn_unprotected("command", error)
        return Command(line, timeout).traced(), runner.kept_note("command", error)


def profile(line: str, timeout: float | None = None, keep_writes: bool = False) -> Step:
    """Return all of a shell command's GPU work as one step."""
    if not any(card.identity != "amd" for card in cards.visible()):
        raise UsageError("A command is profiled by its work on an NVIDIA GPU, and there is none.")
    try:
        run, about_writes = _traced(line, timeout, keep_writes)
    except MissingTool as error:
        raise UsageError(f"The command cannot be traced, since {error}.") from None
    except Failed as error:
        raise UsageError(f"The command {error}") from None
    traced = run.traced
    if not (traced.trace.activities and traced.card):
        raise UsageError(f"The command has no profile: {traced.problem or 'it did no work on a GPU'}.")
    first = min(activity.start for activity in traced.trace.activities)
    trace = traced.trace.after_start_up()
    step = summarize(trace, Places())
    step.limits = traced.limits
    step.host_is_traced = True
    suspects = looking_inside.suspects(step)
    Command(line, timeout or TIMEOUT).look_inside(suspects, str(traced.card.arch), is_protected=True)
    start_up = (
        f"Its start-up, until the GPU's first work, took another {duration((first - run.began_ns) / 1e3)}."
    )
    step.notes += [start_up, NO_OPERATORS, TRACED, about_writes]
    if traced.problem:
        step.notes.append(f"The trace is incomplete: {traced.problem}.")
    step.notes += looking_inside.notes(step)
    return step
