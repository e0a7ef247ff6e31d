"""Run a benchmark's parts row by row, and keep each row as soon as it is measured."""

import gc
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from datetime import date
from pathlib import Path
from typing import Any

import torch

from slowcase.files import read_json
from slowcase.gpu.machine import this_machine

Row = dict[str, Any]
Part = Mapping[str, Callable[[], Row]]


def run(path: Path, parts: Mapping[str, Part], words: Sequence[str]) -> int:
    """Run the parts that `words` names, or all. Return 1 if a row has not `met` its target, or else 0."""
    result = read_json(path) or {}
    met = True
    named = [word for word in words if word in parts]
    for part in named or parts:
        for name, trial in parts[part].items():
            row = result.setdefault(part, {})[name] = trial() | {"date": str(date.today())}
            print(name, json.dumps(row), flush=True)
            if not row.get("met", True):
                met = False
            path.write_text(json.dumps(result | {"machine": asdict(this_machine())}, indent=1) + "\n")
            gc.collect()
            torch.cuda.empty_cache()
    return 0 if met else 1
