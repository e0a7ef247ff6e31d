"""What `slowcase profile` does, and `slowcase compare` for two traces."""

import argparse
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from slowcase import markup
from slowcase.casebook import recording
from slowcase.cli import file_commands, saved_pages
from slowcase.cli.saved_pages import printable
from slowcase.errors import UsageError
from slowcase.files import write_atomically
from slowcase.model.step import Step
from slowcase.profiling import command, comparing, entry
from slowcase.profiling.result import Profile
from slowcase.racing.commands import program_of
from slowcase.reading.quotes import plain
from slowcase.running import batch, signals
from slowcase.site import ownership
from slowcase.tracing import files as traces

NOTEBOOK = Path(entry.__file__).with_name("profile.ipynb")


def _page_for(target: Path, out: Path) -> str:
    """Before a long run, and not after it."""
    batch.prepare(out)
    stem = re.sub(r"[^\w.-]+", "_", re.sub(r"(\.pt\.trace)?(\.json)?(\.gz)?$|\.py$", "", target.name))
    page = f"{stem.lstrip('.')[:100]}-profile"
    page += ownership.suffix(out, page, target)
    ownership.check(out, page)
    saved_pages.check_is_ours(out / f"{page}.json", traces.SAVED)
    return page


def _line(words: Sequence[str]) -> str:
    """Return the shell line for a command that was given as one word, or as several."""
    is_a_line = len(words) == 1 and not Path(words[0]).is_file()
    return words[0] if is_a_line else shlex.join(words)


def _step(args: argparse.Namespace, words: Sequence[str]) -> Step:
    with signals.as_interrupts():
        if args.target:
            return entry.step_of(args.target, words, args.timeout, args.keep_writes)
        return command.profile(_line(words), args.timeout, args.keep_writes)


def profile(args: argparse.Namespace, words: Sequence[str]) -> int:
    """Print a profile, and write its page. `words` are the target's arguments, or else a command."""
    if args.csv:
        step = _step(args, words)
        table = Profile(step).kernels.round(4)
        sys.stdout.write(markup.to_csv([table.columns, *table.itertuples(False)]))
        print(printable("\n".join(step.notes)), file=sys.stderr)
        return 0
    program = Path(args.target) if args.target else program_of(_line(words))
    page = _page_for(program, args.out)
    step = _step(args, words)
    print(printable(repr(Profile(step))), end="\n\n", flush=True)
    saved = args.out / f"{page}.json"
    if earlier := saved_pages.set_aside(saved):
        line = shlex.join(["slowcase", "compare", str(earlier), str(saved)])
        print(f"The profile before this one is kept. To compare them: {line}", flush=True)
    probe = {"name": traces.PROBE, "arguments": {}, "value": asdict(step)}
    machine, date = {"name": step.device, "versions": {}}, recording.now()
    write_atomically(saved, recording.Recording(traces.SAVED, date, machine, probes=[probe]).to_text())
    parameters = {"target": saved.name, "name": plain(program.name), "date": date}
    return saved_pages.write(NOTEBOOK, parameters, page, args.out)


def compare(old: str, new: str, threshold: float) -> int:
    for path in (old, new):
        if not traces.is_trace(path):
            cause = "is not a trace" if Path(path).is_file() else "is not a file"
            raise UsageError(f"A trace can be compared only with another, and {path} {cause}.")
    before, after = comparing.alike(traces.read(Path(old)), traces.read(Path(new)))
    print(
        printable(
            file_commands.as_text(
                comparing.table(before, after).round({"old_us": 1, "new_us": 1, "change_us": 1, "ratio": 3})
            )
        )
    )
    print("", *map(plain, comparing.totals(before, after)), sep="\n")
    outcome, has_failed = comparing.verdict(before, after, threshold)
    print(f"\nEach side is one sample, so there is no interval.\n{outcome}")
    return file_commands.EXIT_REGRESSION if has_failed else 0
