"""The command line's arguments."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

SHIELD = "\0"  # which no argument can hold


def seconds(text: str) -> float:
    if not 0 < (value := float(text)) <= 1e7:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and 10^7 seconds")
    return value


def percentage(text: str) -> float:
    if not 0 <= (value := float(text.removesuffix("%"))) < 1e6:
        raise argparse.ArgumentTypeError(f"{text} is not a percentage of zero or more")
    if 0 < value < 1 and not text.endswith("%"):
        raise argparse.ArgumentTypeError(f"{text} is ambiguous: write {text}% or {100 * value:g}%")
    return value / 100


def runs(text: str) -> int:
    if not 6 <= (count := int(text)) <= 10_000:
        raise argparse.ArgumentTypeError(f"{text} is not from 6, which an interval needs, to 10,000")
    return count


def pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def gpus(text: str) -> str:
    if not re.fullmatch(r"([\w.-]+:)?[0-9]{1,3}", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} is neither a count, such as 1, nor a type and count: h200:1"
        )
    return text


def minutes(text: str) -> int:
    """Not Slurm's two-part form, in which 1:30 is a minute and a half."""
    if not (found := re.fullmatch(r"(\d{1,6})|(?:(\d{1,3})-)?(\d{1,4}):([0-5]\d):([0-5]\d)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is neither minutes nor [DAYS-]H:MM:SS")
    plain, days, hours, rest, secs = (int(part or 0) for part in found.groups())
    if not (total := plain + 1440 * days + 60 * hours + rest + bool(secs)):
        raise argparse.ArgumentTypeError("the time must be more than zero")
    return total


def sbatch_option(text: str) -> tuple[str, str | bool]:
    if not (found := re.fullmatch(r"(?:--)?([a-z][a-z-]*)(?:=(.+))?", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a long option of sbatch, such as mem=64G")
    if found[1] in ("array", "output", "error", "wrap", "nodes", "ntasks", "ntasks-per-node", "clusters"):
        raise argparse.ArgumentTypeError(f"slowcase could not follow jobs with sbatch's --{found[1]}")
    return found[1], found[2] or True


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "slowcase", description="Why is this GPU code slow, and how fast could it be?"
    )
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run investigations into HTML pages; replays without a GPU")
    record = commands.add_parser("record", help="run investigations live, and keep the measurements")
    listing = commands.add_parser("list", help="list investigations, their parameters and recordings")
    commands.add_parser("lab", help="open JupyterLab in this folder, passing on any further arguments")
    commands.add_parser("doctor", help="say what this machine can do, and how to mend each gap")
    new = commands.add_parser("new", help="write a small investigation of your own into this folder")
    new.add_argument("name", metavar="NAME")
    profile = commands.add_parser(
        "profile",
        help="find why a script, a command, or the program in a trace is slow",
        usage="slowcase profile SCRIPT.py|TRACE [OPTIONS] [--] [the script's arguments]\n"
        "       slowcase profile [OPTIONS] -- COMMAND...",
        allow_abbrev=False,
    )
    profile.add_argument(
        "target", nargs="?", metavar="SCRIPT.py|TRACE", help="a trace is from torch's profiler"
    )
    profile.add_argument("--csv", action="store_true", help="print the kernels' times, and write no page")
    profile.add_argument(
        "--keep-writes",
        action="store_true",
        help="run it once, to its end, on the real files; by default what it writes is discarded",
    )
    profile.add_argument(
        "--timeout",
        type=seconds,
        metavar="SECONDS",
        help="for each run; default: 600 for a script, 3600 for a command, and none with --keep-writes",
    )
    versus = commands.add_parser(
        "versus", help="race two shell commands; exits with 1 if B is slower or fails"
    )
    versus.add_argument("a", metavar='"COMMAND A"', help="the old one")
    versus.add_argument("b", metavar='"COMMAND B"', help="the new one")
    versus.add_argument("--runs", type=runs, default=6, help="timed, and as many traced, of each; default: 6")
    versus.add_argument("--timeout", type=seconds, default=600, help="seconds for each run; default: 600")
    versus.add_argument(
        "--same-output",
        type=pattern,
        nargs="?",
        const="",
        metavar="PATTERN",
        help="require the same standard output, or the same lines that match",
    )
    naming = versus.add_mutually_exclusive_group()
    naming.add_argument("--labels", nargs=2, metavar=("A", "B"), help="default: the programs' names")
    naming.add_argument(
        "--show-arguments", action="store_true", help="write the whole commands to the page and the files"
    )
    for command in (profile, versus):
        command.add_argument(
            "--out", type=Path, default=Path("reports"), metavar="DIR", help="default: reports"
        )
    read = commands.add_parser("read", help="show another tool's results as a table of times")
    read.add_argument("file", metavar="FILE", help="- is standard input")
    read.add_argument("--csv", action="store_true", help="write CSV")
    compare = commands.add_parser(
        "compare",
        help="compare two files of results, or two traces; exits with 1 on a regression or a lost result",
    )
    compare.add_argument("old", metavar="OLD")
    compare.add_argument("new", metavar="NEW")
    for command in (compare, versus):
        command.add_argument(
            "--threshold", type=percentage, default=0.05, help="the slowdown allowed; default: 5%%"
        )
    for command in (read, compare):
        command.add_argument("--unit", help="of a table that gives none, such as TFLOPS, GB/s or ms")
        for work in ("flops", "bytes"):
            command.add_argument(f"--{work}", metavar="FORMULA", help="of one call, over the table's columns")
        command.add_argument(
            "--axes", metavar="COLUMNS", help="those that say which case a row is, as in M,N"
        )
        command.add_argument("--contenders", metavar="COLUMNS", help="those that hold results")
        command.add_argument("--counter", metavar="NAME", help="of Google Benchmark, to take as the time")
        command.add_argument("--decimal", metavar="MARK", help="'.' or ',', where 1,250 leaves that open")
    for command in (run, record, listing):
        command.add_argument("names", nargs="*", metavar="NAME|FILE", help="default: the whole casebook")
    for command in (run, record):
        command.add_argument(
            "-p",
            dest="pairs",
            type=lambda word: word.removeprefix(SHIELD),
            nargs=2,
            action="append",
            default=[],
            metavar=("NAME", "VALUE"),
            help="set a parameter",
        )
        command.add_argument(
            "--out", type=Path, default=Path("reports"), metavar="DIR", help="default: reports"
        )
        command.add_argument(
            "--timeout", type=seconds, default=3600, help="seconds for each notebook; default: 3600"
        )
        command.add_argument(
            "--case-timeout", type=seconds, default=600, help="seconds for each case or probe; default: 600"
        )
        command.add_argument("--resume", action="store_true", help="keep what an earlier command finished")
        slurm = command.add_argument_group("Slurm")
        slurm.add_argument("--slurm", action="store_true", help="send the runs as an array job")
        slurm.add_argument("--partition")
        slurm.add_argument("--gpus", type=gpus, metavar="[TYPE:]COUNT", help="default: 1, or 0 for a replay")
        slurm.add_argument(
            "--time", type=minutes, metavar="MINUTES|H:MM:SS", help="for each run; default: 60"
        )
        slurm.add_argument(
            "--sbatch",
            type=sbatch_option,
            action="append",
            metavar="NAME[=VALUE]",
            help="such as account=lab",
        )
    run.add_argument("--sweep", type=Path, metavar="FILE.yaml", help="a grid or list of parameters")
    run.set_defaults(label=None)
    record.set_defaults(source="live", sweep=None)
    run.add_argument(
        "--source", metavar="auto|live|LABEL", help="default: live with a GPU, else the newest recording"
    )
    record.add_argument("--label", help="the recording's name; default: the GPU's")
    return parser


def _with_values_shielded(words: Sequence[str]) -> list[str]:
    """argparse would take the value in `-p flags -O3` for an option."""
    takes_pairs = words[:1] and words[0] in ("run", "record")
    return [
        SHIELD + word if takes_pairs and n > 1 and words[n - 2] == "-p" else word
        for n, word in enumerate(words)
    ]


def parse(words: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """With the words left over: names that follow an option, or JupyterLab's or a script's arguments."""
    parser = _parser()
    if list(words[:1]) == ["profile"]:
        end = words.index("--") if "--" in words else len(words)
        args, rest = parser.parse_known_args(words[:end])
        if not args.target and (rest or not words[end + 1 :]):
            parser.error("profile needs a script, a trace, or -- and a command")
        return args, [*rest, *words[end + 1 :]]
    args, rest = parser.parse_known_args(_with_values_shielded(words))
    strays = [word for word in rest if word.startswith("-") or "names" not in args]
    if strays and args.command != "lab":
        parser.error(f"unrecognized arguments: {' '.join(strays)}")
    return args, rest
