"""The cases of a race, and the arguments that depend on them."""

import inspect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from slowcase.errors import UsageError
from slowcase.model.measurements import describe

Cases = Mapping[str, Iterable[Any]] | Sequence[Mapping[str, Any]] | None
# A result uses these names, so no axis may have one.
RESERVED = {"contender", "status", "reason", "time_us", "low_us", "high_us", "host_us", "end_to_end_us"}
RESERVED |= {"gbs", "tflops", "above_peak", "rounds", "throttled_rounds", "timer", "cache", "kernels"}
RESERVED |= {"notes", "over", "counters"}


def expand(cases: Cases) -> list[dict[str, Any]]:
    """Return each case as a dict of its values, from a race's `cases=`: axes to combine, or a list."""
    if cases is None:
        return [{}]
    if isinstance(cases, Mapping):
        for axis, values in cases.items():
            if isinstance(values, str) or not isinstance(values, Iterable):
                raise UsageError(f"The axis {axis!r} needs a list of values, such as [{values!r}].")
        expanded = [dict(zip(cases, values, strict=True)) for values in itertools.product(*cases.values())]
    elif all(isinstance(case, Mapping) for case in cases):
        expanded = [dict(case) for case in cases]
    else:
        raise UsageError("cases= takes axes, as in {'n': [1, 2]}, or a list of dicts.")
    if not expanded:
        raise UsageError("There are no cases to race.")
    seen = set()
    for case in expanded:
        if taken := RESERVED & case.keys():
            raise UsageError(f"An axis cannot be called {min(taken)!r}: the result uses that name.")
        if case.keys() != expanded[0].keys():
            raise UsageError(f"Every case needs the same axes: {describe(expanded[0])} and {describe(case)}.")
        key = repr(sorted(case.items()))
        if key in seen:
            raise UsageError(f"The case {describe(case)} is listed twice.")
        seen.add(key)
    return expanded


def resolve(option: Any, values: Mapping[str, Any]) -> Any:
    """Return an option's value in one case.

    A constant is returned as it is. A function is called with those of the case's values that it names.
    """
    if not callable(option):
        return option
    try:
        parameters = inspect.signature(option).parameters
    except ValueError:  # a built-in, which does not say what it takes
        return option(**values)
    for name, parameter in parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if name not in values and parameter.default is parameter.empty and not is_variadic:
            axes = ", ".join(values) or "none"
            raise UsageError(f"A function of the case takes {name!r}, which is not among its axes: {axes}.")
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return option(**{axis: value for axis, value in values.items() if takes_all or axis in parameters})
