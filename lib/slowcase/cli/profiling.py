"""What `slowcase profile` does."""

import argparse
import re
import shlex
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from slowcase import markup
from slowcase.casebook import protocols, recording
from slowcase.cli import saved_pages
from slowcase.cli.file_commands import print_report
from slowcase.model.measurements import Machine
from slowcase.model.step import Step
from slowcase.profiling import command, entry
from slowcase.profiling.result import Profile
from slowcase.racing.commands import program_of
from slowcase.running import batch, signals
from slowcase.site import ownership

LONGEST_STEM = 100
NOTEBOOK = Path(entry.__file__).with_name("profile.ipynb")


def _page_for(target: Path, out: Path) -> str:
    """Return the name of the target's page. If that cannot be written, raise now, before a long run."""
    batch.prepare(out)
    stem = re.sub(r"[^\w.-]+", "_", re.sub(r"(\.pt\.trace)?(\.json)?(\.gz)?$|\.py$", "", target.name))
    page = f"{stem.lstrip('.')[:LONGEST_STEM]}-profile"
    page += ownership.suffix(out, page, target)
    ownership.check(out, page)
    saved_pages.check_is_ours(out / f"{page}.json", recording.SAVED_PROFILE)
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


def _save_with_its_page(step: Step, program: Path, page: str, out: Path) -> int:
    path = out / f"{page}.json"
    if earlier := saved_pages.set_aside(path):
        line = shlex.join(["slowcase", "compare", str(earlier), str(path)])
        print(f"The profile before this one is kept. To compare them: {line}", flush=True)
    profiles = [recording.Stored("", {}, step)]
    saved = recording.Recording(
        recording.SAVED_PROFILE, recording.now(), Machine(step.device, {}), profiles=profiles
    )
    saved.protocols = protocols.used_by(saved)
    recording.write(path, saved)
    parameters = {"target": path.name, "name": markup.plain(program.name), "date": saved.date}
    return saved_pages.write(NOTEBOOK, parameters, page, out)


def profile(args: argparse.Namespace, words: Sequence[str]) -> int:
    """Print a profile, and write its page. `words` are the target's arguments, or else a command."""
    if args.csv:
        step = _step(args, words)
        table = Profile(step).kernels.round(4)
        sys.stdout.write(markup.to_csv([table.columns, *table.itertuples(False)]))
        print(*map(markup.plain, step.notes), sep="\n", file=sys.stderr)
        return 0
    program = Path(args.target) if args.target else program_of(_line(words))
    page = _page_for(program, args.out)
    step = _step(args, words)
    print_report(Profile(step), args.json)
    with redirect_stdout(sys.stderr if args.json else sys.stdout):
        print()
        return _save_with_its_page(step, program, page, args.out)
