"""What `slowcase list` does."""

from collections.abc import Sequence

from slowcase.casebook import catalog, notebooks, parameters, recording, staleness
from slowcase.errors import UsageError
from slowcase.model.measurements import describe


def list_investigations(names: Sequence[str]) -> int:
    """Print each investigation's title, parameters and recordings, and return the exit status."""
    for investigation in catalog.choose(names):
        notebook = notebooks.read(investigation.path)
        print(f"{investigation.name}: {notebooks.title(notebook) or ''}")
        defaults = parameters.defaults(notebook)
        for name, default in defaults.items():
            print(f"  -p {name} {default!r}")
        for label, path in catalog.recordings(investigation.name, investigation.folder).items():
            try:
                recorded = recording.read(path)
            except UsageError as error:
                print(f"  --source {label}: {error}")
                continue
            stale = staleness.in_words(recorded, staleness.edits(recorded, investigation.folder, notebook))
            changed = recorded.changed_parameters(defaults)
            given = f", with {describe(changed)}" if changed else ""
            state = f", stale ({stale} changed)" if stale else ""
            print(f"  --source {label}: {recorded.machine.name}, {recorded.date[:10]}{given}{state}")
    return 0
