"""Take a script's inventory. As a program, this is the host that does so."""

import sys
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

import msgspec

from slowcase.hosting import loops
from slowcase.hosting.host import ReportingHost
from slowcase.hosting.inventory import Inventory
from slowcase.hosting.outline import Stepping
from slowcase.hosting.script import UNCOMPILED, Script

if TYPE_CHECKING:
    from slowcase.hosting.survey import Survey


class SurveyingHost(ReportingHost):
    """Follows the script's calls once its imports are done, and stops it after its second step."""

    _survey: "Survey | None" = None
    _has_imported = False
    _hooks = ExitStack()

    def after_torch(self) -> None:
        from slowcase.hosting.survey import Survey

        stepping = msgspec.convert(self.orders["stepping"], Stepping)
        self._survey = loops.listener = Survey(stepping, self.orders["on_gpu"], self.stop)
        self._hooks.enter_context(self._survey.running())
        if self._has_imported:
            self._survey.follow_calls()

    def after_imports(self) -> None:
        self._has_imported = True
        if self._survey:
            self._survey.follow_calls()

    def on_success(self) -> None:
        self.send(
            {"inventory": msgspec.to_builtins(self._survey.inventory() if self._survey else Inventory())}
        )


def inventory_of(script: Script, stepping: Stepping, on_gpu: bool) -> Inventory:
    """Run the script for two steps, with its files protected, and with nothing compiled."""
    uncompiled = replace(script, variables={**script.variables, **UNCOMPILED})
    result = uncompiled.run(__spec__.name, {"stepping": msgspec.to_builtins(stepping), "on_gpu": on_gpu})
    return msgspec.convert(result["inventory"], Inventory)


if __name__ == "__main__":
    SurveyingHost(int(sys.argv[1])).run(sys.argv[2:])
