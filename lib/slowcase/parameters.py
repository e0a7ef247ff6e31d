"""Parse and check parameters that may arrive as text."""

import ast
import json
from collections.abc import Collection, Iterable
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

from slowcase.errors import UsageError, unknown


def literal(text: str) -> Any:
    """Return the value that the text writes as JSON or as a Python literal, or else the text itself."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, RecursionError):
            return parse(text.strip())
    return text


def items(text: str) -> list[str]:
    """Return the items of a list in text. `a,b`, `[a, b]` and `["a", "b"]` all read alike."""
    text = text.strip()
    if text.startswith(("[", "(")):
        parsed = literal(text)
        if isinstance(parsed, list | tuple):
            return [item if isinstance(item, str) else repr(item) for item in parsed]
    if text[:1] + text[-1:] in ("[]", "()"):
        text = text[1:-1]
    return [item.strip() for item in text.split(",") if item.strip()]


def choose(kind: str, wanted: str | Iterable[str], known: Collection[str]) -> list[str]:
    """Return the values of a notebook's list parameter, checked against the `known` ones and in their order.

    Plain papermill passes a list as text, so text is read too. `kind` is what an error calls a value.
    """
    chosen = items(wanted) if isinstance(wanted, str) else list(wanted)
    for name in chosen:
        if name not in known:
            raise unknown(kind, str(name), known)
    if not chosen:
        raise UsageError(f"Choose at least one {kind} from {', '.join(known)}.")
    return [name for name in known if name in chosen]


def within(least: float, most: float, **given: object) -> None:
    """Check that a notebook's parameters lie within limits, as in `within(1, 4096, rows=rows)`.

    If `least` is an int, the values must be whole too.
    """
    kind, noun = (Integral, "whole number") if isinstance(least, int) else (Real, "number")
    for name, value in given.items():
        if not (isinstance(value, kind) and least <= float(value) <= most):
            raise UsageError(f"{name} must be a {noun} from {least:,} to {most:,}, not {value!r}.")
