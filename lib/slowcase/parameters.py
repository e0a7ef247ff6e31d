"""Parameters that arrive as text."""

import ast
import json
from collections.abc import Collection, Iterable
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

from slowcase.errors import UsageError, unknown


def literal(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, RecursionError):
            return parse(text.strip())
    return text


def items(text: str) -> list[str]:
    """`a,b`, `[a, b]` and `["a", "b"]` all read alike."""
    text = text.strip()
    if text.startswith(("[", "(")) and isinstance(parsed := literal(text), list | tuple):
        return [item if isinstance(item, str) else repr(item) for item in parsed]
    if text[:1] + text[-1:] in ("[]", "()"):
        text = text[1:-1]
    return [item.strip() for item in text.split(",") if item.strip()]


def choose(kind: str, wanted: str | Iterable[str], known: Collection[str]) -> list[str]:
    """For notebooks: a list parameter's values, checked and in the known order.

    Plain papermill passes a list as text, so text is read too.
    """
    chosen = items(wanted) if isinstance(wanted, str) else list(wanted)
    for name in chosen:
        if name not in known:
            raise unknown(kind, str(name), known)
    if not chosen:
        raise UsageError(f"Choose at least one {kind} from {', '.join(known)}.")
    return [name for name in known if name in chosen]


def within(least: float, most: float, **given: object) -> None:
    """For notebooks: check parameters, as in `within(1, 4096, rows=rows)`. Whole limits want whole values."""
    kind, noun = (Integral, "whole number") if isinstance(least, int) else (Real, "number")
    for name, value in given.items():
        if not (isinstance(value, kind) and least <= float(value) <= most):
            raise UsageError(f"{name} must be a {noun} from {least:,} to {most:,}, not {value!r}.")
