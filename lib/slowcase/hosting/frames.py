"""Find the user's own frames among those that are running, and their places in the source."""

from collections.abc import Iterator
from functools import cache
from itertools import islice
from types import CodeType, FrameType

from slowcase.hosting import loops
from slowcase.hosting.inventory import Site

_ownership: dict[CodeType, bool] = {}


def is_users(frame: FrameType) -> bool:
    """Say whether the frame runs code from one of the user's files."""
    code = frame.f_code
    if code not in _ownership:
        _ownership[code] = frame.f_globals.get(loops.OWN_PATH) == code.co_filename
    return _ownership[code]


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield the frame, its caller, and so on."""
    while frame:
        yield frame
        frame = frame.f_back


@cache
def _site(code: CodeType, instruction: int) -> Site:
    _, line, _, column = next(islice(code.co_positions(), instruction // 2, None))
    return Site(code.co_filename, line or 0, column or 0)


def site_of(frame: FrameType) -> Site:
    """Return the site of the call that the frame is making."""
    return _site(frame.f_code, frame.f_lasti)


def classes_of(value: object) -> list[str]:
    """Name the value's class and its bases, each as "package.Class"."""
    return [f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(value).__mro__[:-1]]
