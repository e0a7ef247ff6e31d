"""Profile any program, by tracing its GPU work from inside."""

from slowcase.errors import MissingTool, UsageError
from slowcase.explaining.finding import duration
from slowcase.explaining.steps.places import Places
from slowcase.explaining.steps.summary import summarize
from slowcase.gpu import cards
from slowcase.model import launches
from slowcase.model.step import Step
from slowcase.racing.commands import Command, Failed
from slowcase.racing.inspection import MOST_INSPECTED

TIMEOUT = 3600
NO_OPERATORS = "A command's kernels come with no operators or shapes, so they have no floors."
TRACED = "Tracing slowed the host a little, so the wall time and the idle time are upper bounds."


def profile(line: str) -> Step:
    if not any(card.identity != "amd" for card in cards.visible()):
        raise UsageError("A command is profiled by its work on an NVIDIA GPU, and there is none.")
    try:
        traced = (run := (command := Command(line, TIMEOUT)).traced()).traced
    except MissingTool as error:
        raise UsageError(f"The command cannot be traced, since {error}.") from None
    except Failed as error:
        raise UsageError(f"The command {error}") from None
    if not (traced.trace.activities and traced.card):
        raise UsageError(f"The command has no profile: {traced.problem or 'it did no work on a GPU'}.")
    first = min(activity.start for activity in traced.trace.activities)
    trace = traced.trace.after_start_up()
    step, kernels = summarize(trace, Places()), launches.of_trace(trace)[:MOST_INSPECTED]
    command.look_inside(kernels, str(traced.card.arch))
    step.inspected, step.limits, step.host_is_traced = [kernel for _, kernel in kernels], traced.limits, True
    step.notes += [
        f"Its start-up, until the GPU's first work, took another {duration((first - run.began_ns) / 1e3)}.",
        NO_OPERATORS,
        TRACED,
        *([f"The trace is incomplete: {traced.problem}."] if traced.problem else []),
    ]
    step.notes += [
        f"The accesses of {kernel['name'][:40]} were not measured, since {kernel['unmeasured']}."
        for kernel in step.inspected
        if "unmeasured" in kernel
    ]
    return step
