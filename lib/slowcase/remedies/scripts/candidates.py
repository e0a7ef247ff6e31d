"""The remedies that suit a profiled script, and the edited scripts that sets of them make."""

from collections.abc import Collection, Sequence
from pathlib import Path

from slowcase.casebook import recording
from slowcase.errors import first_line
from slowcase.explaining import ranking
from slowcase.hosting.inventory import Inventory
from slowcase.model.step import Step
from slowcase.remedies import predicting
from slowcase.remedies.editing.draft import Blocked, Draft, Sources
from slowcase.remedies.families import common, compiling, graphs
from slowcase.remedies.remedy import Remedy, Situation

Parts = tuple[Remedy, ...]  # in the order in which they are added


def names_of(parts: Sequence[Remedy]) -> list[str]:
    """Return the remedies' names."""
    return [part.name for part in parts]


class Candidates:
    """Sorts the remedies that apply and can be written, each kind from the likeliest gain down."""

    def __init__(
        self,
        remedies: Collection[Remedy],
        situation: Situation,
        step: Step,
        inventory: Inventory,
        main_file: str,
    ) -> None:
        self.obstacles: dict[str, list[str]] = {}
        self._inventory = inventory
        self._main_file = main_file
        self._sources = Sources()
        findings = ranking.everything(step)
        usable = [remedy for remedy in remedies if self._can_be_written(remedy, situation)]
        usable.sort(key=lambda remedy: -round(predicting.speedup([remedy], step, findings) or 1, 1))
        self.lossy = [remedy for remedy in usable if remedy.lowers_precision]
        self.graphs = [remedy for remedy in usable if remedy is graphs.GRAPH]
        if graphs.COMPILED_GRAPH in usable:  # which does all that this mode would
            usable = [remedy for remedy in usable if remedy is not compiling.REDUCE_OVERHEAD]
        self.compilers = [remedy for remedy in usable if remedy.group == common.COMPILER]
        self.light = [
            remedy for remedy in usable if remedy not in (*self.lossy, *self.compilers, *self.graphs)
        ]

    def _draft(self, parts: Sequence[Remedy]) -> Draft:
        draft = Draft(self._inventory, self._sources, self._main_file)
        for part in sorted(parts, key=lambda part: part.order):
            if part.setup:
                draft.add_setup(part.setup)
            if part.edit:
                part.edit(draft)
        return draft

    def _can_be_written(self, remedy: Remedy, situation: Situation) -> bool:
        try:
            if not (remedy.setup or remedy.edit) or not remedy.applies(situation):
                return False
            draft = self._draft([remedy])
            if draft.obstacles:
                self.obstacles[remedy.name] = draft.obstacles
            return bool(draft.files())
        except Blocked as blocked:
            self.obstacles[remedy.name] = list(blocked.args)
        except Exception as error:  # one remedy's fault must not stop the others
            self.obstacles[remedy.name] = [f"it raised {recording.without_paths(first_line(error))}"]
        return False

    def files(self, parts: Sequence[Remedy]) -> dict[Path, bytes]:
        """Return the files that change when all these remedies are written in."""
        return self._draft(parts).files()
