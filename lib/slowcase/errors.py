"""Errors that a user can act on, and their wording."""

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(ValueError):
    """Bad input. The command prints the message without a traceback."""

    def _render_traceback_(self) -> list[str]:
        """What IPython shows in place of one."""
        return [f"{type(self).__name__}: {self}"]


class MissingTool(UsageError):
    """A compiler or disassembler is not installed."""


class NotRecorded(UsageError):
    """The recording does not hold what was asked for."""


class Crashed(UsageError):
    """The measurement ended an earlier process, and is not tried again."""


class TraceLost(RuntimeError):
    """The profiler did not deliver a complete record."""


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    choices = list(known)
    nearest = get_close_matches(name, choices, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UsageError(f"There is no {kind} {name!r}.{hint} Known: {', '.join(choices) or 'none'}.")


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def first_line(error: BaseException) -> str:
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])
