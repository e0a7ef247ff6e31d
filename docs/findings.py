"""Rewrite the casebook's figures in the README and results.md from recordings: python docs/findings.py"""

import base64
import re
import sys
import tempfile
from pathlib import Path

from slowcase import cli
from slowcase.casebook.catalog import HOME
from slowcase.files import read_json
from slowcase.site import index, ownership
from slowcase.site.summaries import Summary

GENERATED = re.compile(r"(?s)(?<=<!-- begin: written by docs/findings.py -->\n).*?(?=<!-- end -->)")


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |\n"


def _findings(cases: list[Summary]) -> str:
    rows = (_row(*(case.finding[part] for part in ("report", "cause", "fix"))) for case in cases)
    return _row("report", "cause", "fix") + "|---|---|---|\n" + "".join(rows)


def _results(case: Summary, out: Path) -> str:
    others = (read_json(out / ownership.STATE / page / "finished.json") for page in case.others.values())
    runs = {str(run.label).upper(): run for run in [case, *(Summary(**other["summary"]) for other in others)]}
    (alt,) = re.findall(r' alt="([^"]+)', case.answer)
    text = f"### {case.title}\n\n![{alt}](figures/{case.name}.png)\n\n"
    text += _row(f"`slowcase run {case.name}`", *runs) + "|---" * (1 + len(runs)) + "|\n"
    for measure in case.figures:
        text += _row(measure, *(run.figures.get(measure, "") for run in runs.values()))
    for claim in case.claims:
        if false_on := [label for label, run in runs.items() if run.claims.get(claim) is False]:
            text += f"\nFalse on the {' and the '.join(false_on)}: “{claim}” "
            text += f"The page says why, under “{case.sections[claim]}”.\n"
    return text


def rewritten(out: Path) -> dict[Path, str]:
    """From the pages in `out`."""
    cases = index.listed(out)
    parts = {
        HOME / "README.md": _findings(cases),
        HOME / "docs/results.md": "\n".join(_results(case, out) for case in cases),
    }
    return {path: part.join(GENERATED.split(path.read_text())) for path, part in parts.items()}


def main(out: Path) -> None:
    if cli.main(["run", "--source", "h200", "--out", str(out)]):
        sys.exit("A replay failed, so nothing was changed.")
    for case in index.listed(out):
        (encoded,) = re.findall(r' src="data:image/png;base64,([^"]+)', case.answer)
        (HOME / f"docs/figures/{case.name}.png").write_bytes(base64.b64decode(encoded))
    for path, text in rewritten(out).items():
        path.write_text(text)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
