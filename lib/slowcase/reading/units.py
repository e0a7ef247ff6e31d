"""Units of time and of rate, and where tables write them."""

import re
from typing import Literal, NamedTuple

from slowcase.errors import UsageError
from slowcase.reading.tables import NUMBER


class Unit(NamedTuple):
    """What a figure measures, and on what scale."""

    kind: Literal["time", "tflops", "gbs", "count", "other"]
    size: float = 1.0  # in microseconds, TFLOP/s or GB/s


OTHER = Unit("other")  # such as megabytes
COUNTED = Unit("count")  # things in a unit of time, such as tokens a second: more is faster
# A Windows code page's µ has been decoded as U+FFFD.
PREFIXES = {"": 1e6, "m": 1e3, "milli": 1e3, "n": 1e-3, "nano": 1e-3, "micro": 1.0} | dict.fromkeys(
    "uµμ\ufffd", 1.0
)
UNITS = {
    prefix + end: Unit("time", size)
    for prefix, size in PREFIXES.items()
    for end in ("s", "sec", "secs", "second", "seconds")
}
UNITS |= {
    name + end: Unit("tflops", size)
    for name, size in (("tflop", 1.0), ("gflop", 1e-3))
    for end in ("s", "/s", "s/s", "/sec", "s/sec")
}
UNITS |= {
    name + end: Unit("gbs", size)
    for name, size in (("mb", 1e-3), ("gb", 1.0), ("tb", 1e3), ("gib", 2**30 / 1e9))
    for end in ("/s", "ps", "/sec")
}
KNOWN = "|".join(sorted(UNITS, key=len, reverse=True))
RATES = "|".join(name for name in KNOWN.split("|") if UNITS[name].kind != "time")
EACH = r"(?:(?:/| per |_per_)(?:it|iter|iteration|step|call|op|batch|token|tok|img|image|sample))?"
FOREIGN = (
    r"[%x×]|[kmgt]i?b|bytes|\w{1,12}(?:/|_per_| per )s(?:ec)?|fps|qps|tps|t?ops|m?[wj]|[mg]hz|cycles|minutes"
)
IN_BRACKETS = re.compile(rf"[(\[](?:in )?({KNOWN}|{FOREIGN}){EACH}(?:[,;][^)\]]*)?[)\]]", re.IGNORECASE)
# Without brackets S is a size, MS a name, and "tokens/s" no time.
AS_A_WORD = re.compile(
    rf"(?<![^\W_])(?!(?:S|MS|US|NS)(?![a-z]))(?:(?!s\b|second\b)|(?<=_))({KNOWN}|(?i:{RATES})"
    rf"|(?!x\b|[wj]\b|ops\b)(?i:{FOREIGN})){EACH}(?![^\W_])"
)
SPREAD = rf" ?\(?(?:±|\+/?-) ?[\d.,]+ ?(?P<last>{KNOWN})?%?\)?"
REMARK = r" ?\((?![\d.,]+\))[^()]*\)"  # but not a second figure, which might be the one that is meant
FIGURE = re.compile(
    rf"(?P<number>{NUMBER.pattern}) ?(?P<unit>{KNOWN}|{FOREIGN})?{EACH}({SPREAD})?({REMARK})?", re.IGNORECASE
)


WORD = re.compile(r"[A-Z]?[a-zµμ]+|[A-Z]+(?![a-z])|\d+|/")  # of a name, in snake case or camel case too
TIME_WORDS = {"time", "latency", "runtime", "duration", "elapsed"}
RATE_WORDS = {"throughput", "bandwidth", "bw", "speed", "rate"}
SECONDS = ("s", "sec", "second")
TIME_UNITS = {name for name, unit in UNITS.items() if unit.kind == "time"} | {"min", "minute", "h", "hour"}
THINGS = re.compile(
    r"[kmg]?(tok|token|sample|img|image|it|iter|iteration|step|op|req|request|frame|batch|elem|element|item|row"
    r"|seq|sequence|example|query|querie|word|event|byte|update|call|particle|cell|point|pixel|msg|message)(e?s)?"
)


def _divides_by_time(name: str) -> bool | None:
    """Say whether a name's unit of time is a denominator, as in tokens/ms. None if that is unclear."""
    words = [word.lower() for word in WORD.findall(name)]
    names_a_rate = not RATE_WORDS.isdisjoint(words)
    for subject, divider, unit in zip(words, words[1:], words[2:], strict=False):
        if divider in ("/", "per") and unit in TIME_UNITS:
            if subject in TIME_WORDS:  # "time / ms" is how SI labels an axis
                return False
            is_a_rate = names_a_rate or THINGS.fullmatch(subject) or divider == "per" or unit in SECONDS
            return True if is_a_rate else None
    if re.search(r"(?<![a-z])s ?\^?[-\u2212]1", name):
        return True
    if not TIME_WORDS.isdisjoint(words) or TIME_UNITS.isdisjoint(words[-1:]) or words[-1] in ("min", "h"):
        return False
    # "tok_s" may be a rate, while "step_s" and "steps (s)" are times.
    things = words[-2] if len(words) > 1 and not IN_BRACKETS.search(name) else ""
    if THINGS.fullmatch(things) and (things.endswith("s") or things in ("tok", "img", "it", "req")):
        return True if names_a_rate else None
    return None if "throughput" in words else False


def microseconds(amount: float, unit: str) -> float:
    """Return a time that is given in the named unit, in microseconds."""
    if UNITS.get(unit, OTHER).kind != "time":
        raise UsageError(f"{unit[:20]!r} is not a unit of time")
    return amount * UNITS[unit].size


def _named(text: str) -> Unit:
    is_counted = re.search(r"(/|[_ ]per[_ ])s(ec)?$|^[fqt]ps$", text.lower())
    return UNITS.get(text.lower(), COUNTED if is_counted else OTHER)


def in_name(name: str) -> tuple[str, Unit | None]:
    """Return a column's name without its unit, and the unit. One that could be a time or a rate is None."""
    written = IN_BRACKETS.search(name) or AS_A_WORD.search(name)
    unit = _named(written[1]) if written else None
    if not unit or unit.kind in ("time", "other"):
        divides = _divides_by_time(name)
        if divides is not False:
            return name, COUNTED if divides else None
    if not written:
        return name, None
    return " ".join(f"{name[: written.start()]} {name[written.end() :]}".split()), unit


def in_cell(cell: str) -> tuple[str, Unit | None] | None:
    """Return the number and its unit, if the cell is a figure."""
    match = FIGURE.fullmatch(cell)
    if not match:
        return None
    unit = match["unit"] or match["last"]
    return match["number"].strip(), _named(unit) if unit else None
