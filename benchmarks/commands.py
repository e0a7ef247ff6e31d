"""Test `slowcase versus` on a GPU, with nvcc: `python benchmarks/commands.py tests/data/versus.json`.

Exits with 1 if a first cause is wrong, or a kernel's ratio is over 5% from that of the program's own timer.
"""

import json
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from slowcase.casebook import migrations, recording
from slowcase.racing.command_races import measure
from slowcase.results.versus import Versus

PROGRAMS = Path(__file__).with_name("programs")


def built(form: str, folder: Path, *flags: str) -> str:
    """Compile one form of the transpose, and return the program's path."""
    command = ["nvcc", "-O3", "-arch=sm_90", f"-DFORM={form}", *flags, str(PROGRAMS / "transpose.cu")]
    subprocess.run([*command, "-o", folder / form], check=True)
    return str(folder / form)


def own_us(program: str) -> float:
    """Return the time that the program's own timer gives."""
    return statistics.median(float(subprocess.check_output(program).split()[-1]) for _ in range(2))


def trial(cause: str, lines: list[str], own_ratio: float | None, answer: str | None) -> dict[str, Any]:
    """Race two commands, and return the race with whether its cause and its ratio are as expected."""
    titles = [" ".join(Path(word).name for word in shlex.split(line)) for line in lines]
    race = measure(lines, same_output=answer, titles=titles)
    versus = Versus(race)
    print(versus, f"Its own timer: {own_ratio}\n", sep="\n", flush=True)
    explanation = versus.explain()
    met = bool(explanation and explanation.causes and explanation.causes[0].kind == cause)
    met &= own_ratio is None or abs(versus.kernels.ratio[0] / own_ratio - 1) <= 0.05
    outcome = {"cause": cause, "own_ratio": own_ratio, "met": bool(met)}
    return outcome | {"format": migrations.FORMAT, "data": recording.as_json(race)}


def main(path: Path) -> int:
    """Run the trials into a file, and return the exit status."""
    trials = []
    with tempfile.TemporaryDirectory() as folder:
        padded = built("padded", Path(folder))
        # One has line information, and the other only the PTX that nvcc keeps by default.
        for cause, form, *flags in (
            ("uncoalesced access", "naive"),
            ("bank conflicts", "conflicted", "-lineinfo"),
        ):
            slow = built(form, Path(folder), *flags)
            trials.append(trial(cause, [padded, slow], own_us(slow) / own_us(padded), "answer"))
    script = shlex.join([sys.executable, str(PROGRAMS / "matmuls.py")])
    trials.append(trial("tensor cores unused", [script, f"CUPY_TF32=1 {script}"], None, None))
    path.write_text("[\n" + ",\n".join(map(json.dumps, trials)) + "\n]\n")
    return 0 if all(outcome["met"] for outcome in trials) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
