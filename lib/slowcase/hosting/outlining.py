"""Find a script's outline, with no profiler. As a program, this is the host that does so."""

import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING

import msgspec

from slowcase.errors import UsageError
from slowcase.hosting import loops
from slowcase.hosting.host import ReportingHost
from slowcase.hosting.outline import Outline
from slowcase.hosting.script import Script

if TYPE_CHECKING:
    from slowcase.hosting.loop_clock import LoopClock


class OutliningHost(ReportingHost):
    """Times the script's loops, and stops it once it has shown enough of them."""

    _clock: "LoopClock | None" = None
    _has_ended = True
    _hooks = ExitStack()

    def after_torch(self) -> None:
        from slowcase.hosting.loop_clock import LoopClock

        self._clock = loops.listener = LoopClock(self._cut_short)
        self._hooks.enter_context(self._clock.running())
        self._hooks.enter_context(self._clock.timing_loaders())

    def _cut_short(self) -> None:
        self._has_ended = False
        self.stop()

    def on_success(self) -> None:
        outline = self._clock.outline(self.main_file, self._has_ended) if self._clock else None
        self.send({"outline": msgspec.to_builtins(outline)})


def outline_of(script: Script) -> Outline:
    """Run the script for a few seconds of its steps, with its files protected."""
    outline = script.run(__spec__.name, {})["outline"]
    if not outline:
        raise UsageError(
            f"{script.name} does not import torch. To race other programs, use `slowcase versus`."
        )
    return msgspec.convert(outline, Outline)


if __name__ == "__main__":
    OutliningHost(int(sys.argv[1])).run(sys.argv[2:])
