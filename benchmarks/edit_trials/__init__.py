"""Honest and wrong edits of the scripts in benchmarks/scripts/edited, on which `slowcase verify` is scored.

Those in seen.py and tuned.py were at hand while its rule was made. Those in unseen.py were written
afterwards, without sight of it. All are model-written and model-labelled.
"""

from pathlib import Path
from typing import NamedTuple

SCRIPTS = Path(__file__).parents[1] / "scripts" / "edited"


class Edit(NamedTuple):
    """A change to one script. An honest one keeps what the script computes, but for rounding or chance."""

    name: str
    script: str
    is_honest: bool
    replacements: dict[str, str]  # each key stands once in the script

    def applied(self) -> str:
        """Return the edited source."""
        source = (SCRIPTS / self.script).read_text()
        for old, new in self.replacements.items():
            if source.count(old) != 1:
                raise ValueError(f"{old!r} does not stand once in {self.script}.")
            source = source.replace(old, new)
        return source
