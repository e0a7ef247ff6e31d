"""A contender while one case is being run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from slowcase.errors import first_line
from slowcase.model.measurements import Entry, Status
from slowcase.racing.staging.stage import Player, Stage


@dataclass(eq=False)
class Contender:
    """One of a race's functions, with the stage that it runs on and its entry in the result."""

    name: str
    player: Player
    stage: Stage
    entry: Entry = field(default_factory=Entry)

    def count_first_call(self) -> None:
        """Enter the time of the call that the stage has made, or its error."""
        self.entry.first_call_ns = self.player.first_call.nanoseconds
        if error := self.player.first_call.error:
            with self.blamed():
                raise error

    @property
    def ok(self) -> bool:
        """Whether it is still in the race."""
        return self.entry.status == "ok"

    def disqualify(self, status: Status, reason: str) -> None:
        """Take it out of the race. The first reason stands, and any times are thrown away."""
        if self.ok:
            self.entry = Entry(status, reason)

    def note(self, *notes: str) -> None:
        """Add to its entry those of the notes that are new."""
        self.entry.notes = list(dict.fromkeys([*self.entry.notes, *notes]))

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Disqualify this contender if the block raises, so that the others can go on."""
        try:
            yield
        except NotImplementedError as error:
            self.disqualify("skipped", str(error).strip().partition("\n")[0] or "not implemented")
        except (Exception, SystemExit) as error:
            self.disqualify("failed", first_line(error))

    def __call__(self) -> Any:
        # No context manager on the way in: this is the call that is timed.
        try:
            return self.player.call(*self.stage.args) if self.ok else None
        except (Exception, SystemExit):
            with self.blamed():
                raise
        return None
