"""The `slowcase` command. It imports nothing heavy until the arguments have been read.

arguments.py reads them. `run` and `record` go to running/. profiling.py, scripts.py, versus.py,
file_commands.py, authoring.py and listing.py carry out the others. saved_pages.py writes the first three's
pages.
"""

import argparse
import io
import sys
from collections.abc import Sequence

from slowcase.cli.arguments import parse
from slowcase.errors import UsageError

EXIT_USAGE, EXIT_INTERRUPTED, EXIT_PIPE = 2, 130, 141


def _run(args: argparse.Namespace, names: list[str]) -> int:
    from dataclasses import replace

    from slowcase.casebook import catalog
    from slowcase.running import batch, jobs, jupyter, slurm

    for option in ("partition", "gpus", "time", "sbatch"):
        if getattr(args, option) and not args.slurm:
            raise UsageError(f"--{option} goes with --slurm.")
    if args.label is not None:
        catalog.recording_path("", args.label, args.out)
    limits = jupyter.Limits(args.timeout, args.case_timeout)
    planned = [
        replace(job, record=args.command == "record", label=args.label)
        for job in jobs.plan(names, args.pairs, args.source, args.sweep, args.out, limits)
    ]
    cluster = slurm.Options(args.partition, args.gpus, args.time, dict(args.sbatch or ()))
    if args.slurm:
        slurm.check(planned)
    batch.prepare(args.out)
    planned = jobs.with_own_pages(planned)
    return batch.run(planned, args.out, args.resume, args.sweep, cluster if args.slurm else None)


def _dispatch(args: argparse.Namespace, rest: list[str]) -> int:
    if args.command in ("new", "lab"):
        from slowcase.cli import authoring

        return authoring.new(args.name) if args.command == "new" else authoring.open_lab(rest)
    if args.command == "profile":
        from slowcase.cli import profiling

        return profiling.profile(args, rest)
    if args.command in ("verify", "speedup"):
        from slowcase.cli import scripts

        return scripts.verify(args, rest) if args.command == "verify" else scripts.speedup(args, rest)
    if args.command == "versus":
        from slowcase.cli import versus

        return versus.versus(args)
    if args.command in ("read", "compare"):
        from slowcase.cli import file_commands

        return file_commands.show_file(args) if args.command == "read" else file_commands.compare(args)
    if args.command == "doctor":
        from slowcase.lab import doctor

        return doctor.doctor()
    if args.command == "list":
        from slowcase.cli import listing

        return listing.list_investigations(args.names + rest)
    return _run(args, args.names + rest)


def main(arguments: Sequence[str] | None = None) -> int:
    """Carry out a command line, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a name that the terminal cannot show
    try:
        return _dispatch(*parse(sys.argv[1:] if arguments is None else arguments))
    except BrokenPipeError:  # the reader, such as head, has seen enough
        sys.stdout = None
        return EXIT_PIPE
    except (UsageError, OSError) as error:
        print(f"slowcase: {error}", file=sys.stderr)
        return EXIT_USAGE
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
