"""Rewrite what is generated from the source: `python docs/reference.py`.

That is the tables of docs/causes.md, from the kinds of finding, and the recordings' schema, from their types.
"""

import json
import re
from pathlib import Path

import msgspec
from benchmark_tables import table

from slowcase.casebook import recording
from slowcase.casebook.catalog import HOME
from slowcase.explaining.kinds import KINDS, Scope

GENERATED = re.compile(r"(?s)(?<=<!-- begin: written by docs/reference.py -->\n).*?(?=<!-- end -->)")


def _tables_of_kinds() -> str:
    sections = []
    for scope in Scope:
        rows = (
            [f"`{name}`", kind.evidence, kind.cost] for name, kind in KINDS.items() if kind.scope == scope
        )
        sections.append(f"## {scope.value}\n\n{table(['kind', 'evidence', 'the time at stake'], rows)}")
    return "\n".join(sections)


def rewritten() -> dict[Path, str]:
    """Return the new text of each file."""
    causes = HOME / "docs/causes.md"
    schema = Path(recording.__file__).with_name("recording.schema.json")
    return {
        causes: GENERATED.sub(lambda _: _tables_of_kinds(), causes.read_text()),
        schema: json.dumps(msgspec.json.schema(recording.Recording), separators=(",", ":")).replace(
            '}},"', '}},\n"'
        )
        + "\n",
    }


if __name__ == "__main__":
    for path, text in rewritten().items():
        path.write_text(text)
