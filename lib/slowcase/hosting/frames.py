"""Find the user's own frames among those that are running, and their places in the source."""

from collections.abc import Iterator
from functools import cache
from itertools import islice
from types import CodeType, FrameType

from slowcase.hosting import loops
from slowcase.hosting.inventory import Site


def is_users(frame: FrameType) -> bool:
    """Say whether the frame runs code from one of the user's files."""
    return bool(frame.f_globals.get(loops.OWN_PATH) == frame.f_code.co_filename)


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield the frame, its caller, and so on."""
    while frame:
        yield frame
        frame = frame.f_back


@cache
def _end_of(code: CodeType, instruction: int) -> tuple[int, int]:
    _, line, _, column = next(islice(code.co_positions(), instruction // 2, None))
    return line or 0, column or 0


def site_of(frame: FrameType) -> Site:
    """Return the site of the call that the frame is making."""
    return Site(frame.f_code.co_filename, *_end_of(frame.f_code, frame.f_lasti))


def classes_of(value: object) -> list[str]:
    """Name the value's class and its bases, each as "package.Class"."""
    return [f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(value).__mro__[:-1]]
