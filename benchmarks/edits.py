"""Count how often `slowcase verify` is right: `python benchmarks/edits.py [SET|all] [OUT.csv]`."""

import json
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

import pandas as pd
from edit_trials import SCRIPTS, Edit

AGREEING = ("same", "other random numbers")


def judge(edit: Edit) -> dict[str, Any]:
    """Run the command on one edit, and return a row with its outcome."""
    with tempfile.TemporaryDirectory() as folder:
        new = Path(folder, "new.py")
        new.write_text(edit.applied())
        command = [sys.executable, "-m", "slowcase", "verify", str(SCRIPTS / edit.script), new.name, "--json"]
        printed = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    result = json.loads(printed.stdout) if printed.stdout else {"answers": "error", "reason": printed.stderr}
    is_right = result["answers"] in AGREEING if edit.is_honest else result["answers"] == "different"
    row = {"script": edit.script, "edit": edit.name, "honest": edit.is_honest, "right": is_right}
    return row | {"answers": result["answers"], "reason": result["reason"]}


def main(which: str = "all", out: str | None = None) -> None:
    """Judge each edit of those sets, and print the score."""
    rows = []
    for name in ("seen", "tuned", "unseen") if which == "all" else (which,):
        for edit in import_module(f"edit_trials.{name}").EDITS:
            rows.append({"set": name, **judge(edit)})
            print(*rows[-1].values(), sep=" | ", flush=True)
    table = pd.DataFrame(rows)
    print(table.groupby(["set", "honest"]).right.agg(["sum", "count"]))
    if out:
        table.to_csv(out, index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
