"""Decide which columns of a general table are axes, which are contenders, and which are neither."""

import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from slowcase.errors import UsageError
from slowcase.reading.columns import (
    A_STATISTIC,
    LIBRARY,
    NOT_ASKED_FOR,
    RATE,
    SPEEDUP,
    STATISTICS,
    TIME,
    Column,
    telling_apart,
)
from slowcase.reading.hints import Hints

LEAST_SIGNS_OF_A_SIZE = 2  # of three: it stands before the results, is whole, and tells rows apart
LEAST_ROWS_FOR_A_CONSTANT = 3  # in which a whole number must stay the same, to be taken for a size


@dataclass
class Roles:
    """What each column of a table is taken to be. As text, it is the note that tells the user."""

    axes: list[Column] = field(default_factory=list)
    contenders: dict[Column, str] = field(default_factory=dict)  # with their names
    left_out: dict[Column, str] = field(default_factory=dict)  # with the reason

    def __str__(self) -> str:
        parts = {
            "Axes": [axis.header or "the unnamed column" for axis in self.axes] or ["none"],
            "Contenders": [column.header for column in self.contenders],
            "Left out": [f"{column.header} ({why})" for column, why in self.left_out.items()],
        }
        return " ".join(f"{part}: {', '.join(names)}." for part, names in parts.items() if names)


def _ask_whether_axis(doubtful: Column, axes: Sequence[Column]) -> UsageError:
    """Return the error that asks whether a column is an axis, with the option to pass for each answer."""

    def option(columns: Sequence[Column]) -> str:
        headers = [column.header for column in columns if column.header]
        names = (f'"{header}"' if "," in header else header for header in headers)
        return f"--axes {shlex.quote(','.join(names))}"

    others = [axis for axis in axes if axis is not doubtful]
    return UsageError(
        f"it does not show which columns are sizes. Pass {option([*others, doubtful])} "
        f"if {doubtful.header!r} is an axis, or {option(others)} if it is not; "
        "or name the results with --contenders"
    )


def _is_needed(column: Column, axes: Sequence[Column]) -> bool:
    """Say whether the column tells apart rows that the axes do not."""
    return bool(telling_apart([axis.cells for axis in axes], {column: column.cells}))


def _add_axes_beside_results(
    unknown: Sequence[Column], leading: Sequence[Column], axes: list[Column], hints: Hints
) -> None:
    """Add the sizes among the `unknown` columns to the axes, where units or the user show the results."""
    for column in unknown:
        signs = [column in leading, column.is_whole, _is_needed(column, axes)]
        is_size = sum(signs) >= LEAST_SIGNS_OF_A_SIZE
        if is_size and not column.reads(LIBRARY) and (column in leading or not column.unit):
            axes.append(column)
        elif column.figures and not (hints.contenders or column.unit or column.reads(f".*({TIME}|{RATE}).*")):
            raise _ask_whether_axis(column, axes)


def _add_axes_without_units(unknown: Sequence[Column], axes: list[Column]) -> None:
    """Add the `unknown` columns to the axes, up to the first that looks like a result.

    Sizes are whole numbers, and measurements seldom are.
    """
    for index, column in enumerate(unknown[:-1]):
        is_needed = _is_needed(column, axes)
        _, statistic = column.subject
        if column.reads(f"{LIBRARY}|.*({TIME}|{RATE}).*") or statistic or not column.figures:
            return
        is_constant = len(column.cells) >= LEAST_ROWS_FOR_A_CONSTANT and len(set(column.cells)) == 1
        if column.is_whole and (is_needed or is_constant):
            axes.append(column)
            continue
        are_named = all(axis.is_parameter or axis.is_text for axis in axes)
        are_all_whole = all(later.is_whole for later in unknown[index:])
        follows_k = bool(axes) and axes[-1].header == "K"
        if is_needed or (column.is_whole and not (follows_k or (are_named and are_all_whole))):
            raise _ask_whether_axis(column, axes)
        return


def _axes(
    columns: Sequence[Column], results: Sequence[Column], derived: dict[Column, str], hints: Hints
) -> list[Column]:
    """Return the columns that say which case a row is, where the user has not named them.

    `results` are the columns known to hold results, and `derived` those known not to, such as ratios.
    """
    free = [column for column in columns if column not in results and column not in derived]
    if results:
        leading = columns[: columns.index(results[0])]
    else:
        first = next((column for column in free[1:] if not (column.is_text or column.is_parameter)), None)
        leading = columns[: columns.index(first)] if first else columns
    axes = [
        column
        for column in free
        if (column.is_parameter and (column in leading or not column.unit))
        or (column in leading and column.is_text)
        or (column is columns[0] and not column.reads(LIBRARY))
    ]
    # A remark, a number of iterations or an MLP's ratio may be what was varied.
    spare = [column for column in free if column.is_text]
    spare += [column for column in leading if column in derived and not column.reads(SPEEDUP)]
    axes += telling_apart([axis.cells for axis in axes], {column: column.cells for column in spare})
    unknown = [column for column in free if column not in axes and not column.is_text]
    if results:
        _add_axes_beside_results(unknown, leading, axes, hints)
    else:
        _add_axes_without_units(unknown, axes)
    return [column for column in columns if column in axes]


def _rank(column: Column, hints: Hints) -> tuple[bool, int]:
    """Return a key that is lowest for a time rather than a rate, and then for the most typical statistic."""
    if column.unit:
        is_other = column.unit.kind != "time"
    else:
        is_other = column.reads(f".*({RATE}).*") != bool(hints.unit and hints.unit.kind != "time")
    statistic = column.subject[1]
    return is_other, STATISTICS.index(statistic) if statistic in STATISTICS else len(STATISTICS)


def _choose_contenders(candidates: Sequence[Column], roles: Roles, hints: Hints) -> None:
    """Make a contender of the best of the columns that measure one thing, and leave out the others."""
    subjects = defaultdict(list)
    for column in candidates:
        subjects[column.subject[0]].append(column)
    best = {subject: min(_rank(column, hints) for column in group) for subject, group in subjects.items()}
    for column in candidates:
        subject, statistic = column.subject
        name = column.name
        if statistic and len(subjects[subject]) > 1:
            name = re.sub(rf"(?i)[\W_]*{statistic}[\W_]*", " ", name).strip() if subject else "time"
        # A statistic of nothing named is one of the other columns, but their total is a time of its own.
        is_of_others = not subject and len(subjects) > 1 and statistic != "total"
        if statistic and (_rank(column, hints) > best[subject] or is_of_others):
            roles.left_out[column] = "a total" if statistic == "total" else A_STATISTIC
        elif _rank(column, hints) > best[subject] or name in roles.contenders.values():
            roles.left_out[column] = "the same in another unit"
        else:
            roles.contenders[column] = name


def _derived(
    columns: Sequence[Column], named: Sequence[Column], given: Sequence[Column]
) -> dict[Column, str]:
    """Return the columns that hold no result, such as ratios and statistics, each with the reason.

    `named` are the user's contenders, and `given` the user's axes.
    """
    names = {column.name.lower() for column in columns}
    derived = {}
    for column in columns:
        if column in named or column in given:
            continue
        if why := column.why_no_result(names):
            derived[column] = why
    # Beside a count of calls, a total is over those calls, and not over one call's parts.
    if any(column.reads(".*(calls|launches|instances)") for column in columns):
        for column in columns:
            if column.reads("total( time)?") and column not in named:
                derived[column] = "a total"
    return derived


def assign(columns: Sequence[Column], hints: Hints) -> Roles:
    """Give each column its role. Where the table leaves one in doubt, raise a UsageError that asks."""
    named = [column for column in columns if column.is_among(hints.contenders)]
    given = [
        column for column in columns if column.is_among(hints.axes) or (not column.header and column.is_text)
    ]
    derived = _derived(columns, named, given)
    measured = [
        column for column in columns if column.is_measured and column not in derived and column not in given
    ]
    results = [column for column in columns if column in measured or column in named]
    axes = _axes(columns, results, derived, hints) if hints.axes is None else given
    roles = Roles(axes, left_out={column: why for column, why in derived.items() if column not in axes})
    candidates = []
    for column in columns:
        if column in axes or column in derived or column in named:
            continue
        if column.is_text and not column.is_measured:
            roles.left_out[column] = "text"
        elif hints.contenders is not None:
            roles.left_out[column] = NOT_ASKED_FOR
        elif column.unit and not column.is_measured and (measured or hints.unit):
            roles.left_out[column] = "no time or rate"
        elif column.figures and not column.unit and measured and not hints.unit:
            roles.left_out[column] = "no unit"
        else:
            candidates.append(column)
    _choose_contenders(candidates, roles, hints)
    for column in named:
        has_twin = any(other.name == column.name for other in named if other is not column)
        roles.contenders[column] = column.header if has_twin else column.name
    if len(axes) == len(columns) and hints.axes is None and not axes[-1].is_text:
        raise _ask_whether_axis(axes[-1], axes)
    return roles
