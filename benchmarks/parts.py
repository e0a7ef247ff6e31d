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
    """The parts that `words` names, or all. Gives 1 if a row says that it has not `met` its target."""
    result, met = read_json(path) or {}, True
    for part in [word for word in words if word in parts] or parts:
        for name, trial in parts[part].items():
            row = result.setdefault(part, {})[name] = trial() | {"date": str(date.today())}
            print(name, json.dumps(row), flush=True)
            met &= bool(row.get("met", True))
            path.write_text(json.dumps(result | {"machine": asdict(this_machine())}, indent=1) + "\n")
            gc.collect()
            torch.cuda.empty_cache()
    return int(not met)
