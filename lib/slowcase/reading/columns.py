"""Tell from a column's name and cells what it holds: a size, a time, a ratio, a statistic or text."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from slowcase.reading import pasted, units

Name = TypeVar("Name")
# These are matched against a name's words, in lower case.
SIZE = (
    r"[mnk]|.*(size|len|length|dim|dims|heads?|ctx|rows|cols|features|channels|elements|numel)|(n|num|d) \w+"
    r"|(.* )?(batch|bs|bsz|seq|seqlen|size|block|tile|width|height|depth|tokens|layers|threads|warps|stages"
    r"|gpus|experts|topk|splits?|stride|groups|causal|bits|hidden|vocab|rank|id|index|[dt]p)( \w| k?v)?"
)
FRACTION = r"p|(.* )?(dropout|sparsity|density|alpha|beta|scale|eps|lr|temperature|prob|fraction)( p| rate)?"
LIBRARY = (
    r"(.* )?(triton|(py)?torch|cublas(lt)?|cudnn|cutlass|cuda|cupy|numpy|jax|rocblas|hipblas(lt)?|flash\w*"
    r"|sdpa|xformers|eager|compiled?|inductor|naive|native|fused|unfused|baseline|reference|mine|ours|old|new"
    r"|before|after)( .*)?"
)
SPEEDUP = (
    r".*(speed ?up|slow ?down|improvement).*|((abs|time) )?(diff|difference|delta|change|overhead|gain|δ)"
)
RATIO = (
    r"(.* )?(ratio|vs|relative|gain|faster|slower|efficiency|util\w*|mfu|percent\w*|pct|factor|diff)( .*)?"
)
SPREAD = (
    r"(.* )?(std|stdev|stddev|std dev|sd|deviation|variance|cv|ci\d*|iqr|noise|err|error|stderr)|stde?v .*"
)
LAUNCHES = r"((n|num|number of) )?(calls|launches|instances)"
COUNT = r"((n|num|number of) )?(calls|launches|instances|samples|runs|rounds|reps|repeats|iters|iterations)"
NO_SPEED = (
    r"(.* )?(accuracy|acc|top ?[15]|ppl|perplexity|score|params|parameters|occupancy|regs|registers|power)"
    r"|vram|((train|val|test) )?loss|((peak|max|gpu) )?mem(ory)?( used| usage)?"
)
NO_DURATION = r"(.* )?(time ?stamp|saved|savings?)( .*)?"  # though it has a unit of time
SHARE_OF_PEAK = r"(.* )?(mfu|hfu|efficiency|util\w*)( .*)?"
CHECK = r"(.* )?(status|correct(ness)?|pass(ed)?|valid|verified|check|allclose|ok)"
SHARE = re.compile(r"[+-]?[\d.,]+ ?[%x×]")
TIME = "time|latency|runtime|duration|elapsed"
RATE = "throughput|bandwidth|bw|perf|performance|speed"
# Some of the reasons for which a column is left out.
A_RATIO, A_STATISTIC, NOT_ASKED_FOR = "a ratio", "a statistic", "not asked for"
# The most typical first. A column that names none is taken to be typical.
STATISTICS = ("median", "med", "p50", "mean", "avg", "average", "", "min", "best", "max", "low", "high")


@dataclass(eq=False)
class Column:
    """One column of a table whose format is not known. Columns compare by identity."""

    header: str
    cells: list[str]

    @cached_property
    def figures(self) -> list[tuple[str, units.Unit | None]]:
        """The number and the unit of each cell that holds a figure."""
        return list(filter(None, map(units.in_cell, self.cells)))

    @cached_property
    def unit(self) -> units.Unit | None:
        """The unit in the header, or else the first one in a cell."""
        return units.in_name(self.header)[1] or next((unit for _, unit in self.figures if unit), None)

    @cached_property
    def has_unit_in_header(self) -> bool:
        """Whether the header names the unit, so that the cells need not."""
        return units.in_name(self.header)[1] is not None

    @cached_property
    def name(self) -> str:
        """The header, without a unit in brackets."""
        bare = units.in_name(self.header)[0] if units.IN_BRACKETS.search(self.header) else ""
        return bare or self.header

    @cached_property
    def words(self) -> list[str]:
        """The header's words in lower case, without the unit."""
        return re.findall(r"[^\W_]+", units.in_name(self.header)[0].lower())

    def reads(self, pattern: str) -> bool:
        """Say whether the pattern matches all the header's words, with one space between them."""
        return bool(re.fullmatch(pattern, " ".join(self.words)))

    @cached_property
    def subject(self) -> tuple[str, str]:
        """What the column measures, without words such as "time", and the statistic, if it names one."""
        words = [word for word in self.words if not re.fullmatch(f"{TIME}|{RATE}", word)]
        for end in (-1, 0) if words else ():
            if words[end] in STATISTICS or re.fullmatch(r"[pq]\d\d+|total", words[end]):
                statistic = words.pop(end)
                return " ".join(words), statistic
        return " ".join(words), ""

    @cached_property
    def is_text(self) -> bool:
        """Whether the cells are names, remarks or lists of sizes, rather than figures."""
        absent = {cell.lower() for cell in self.cells if pasted.is_absent(cell)}
        present = sum(not pasted.is_absent(cell) for cell in self.cells)
        if not present:
            return not self.unit and ("none" in absent or self.reads(CHECK))
        is_list = "shape" in self.words and any("," in cell for cell in self.cells)
        return is_list or 2 * len(self.figures) <= present

    @cached_property
    def is_whole(self) -> bool:
        """Whether the column has figures, and all of them are whole numbers."""
        whole = r"[+-]?\d+([,' ]\d{3})*([.,]0+)?"
        return bool(self.figures) and all(re.fullmatch(whole, number) for number, _ in self.figures)

    @property
    def is_measured(self) -> bool:
        """Whether the unit is one of time, of arithmetic throughput or of bandwidth."""
        return self.unit not in (None, units.OTHER, units.COUNTED)

    @property
    def is_parameter(self) -> bool:
        """Whether the column looks like a setting: a size in whole numbers, or a fraction such as dropout."""
        is_size = self.reads(SIZE) or re.fullmatch(r"[B-Z]|[A-Z]+_[A-Z]+", self.header)
        return bool(is_size and self.is_whole) or self.reads(FRACTION)

    def is_among(self, names: Sequence[str] | None) -> bool:
        """Say whether `names` has this column's header, with or without its unit."""
        return bool({self.header, self.name} & set(names or ()))

    def why_no_result(self, names: set[str]) -> str | None:
        """Return why the column is no contender's result, or None if it may be one.

        `names` are those of the table's columns, in lower case, by which "mine/torch" is known as a ratio.
        """
        if self.reads(SPREAD) or re.search("±|σ", self.header):
            return A_STATISTIC
        if self.reads(SPEEDUP):
            return A_RATIO
        if self.reads(NO_DURATION) and self.is_measured:
            return "no time or rate"
        # Beside a unit of time, a name such as "relative attention" is a kernel's.
        if self.is_measured or self.is_text:
            return None
        sides = {side.strip().lower() for side in self.header.split("/")}
        is_marked = re.search(r"%|\(x\)", self.header) or any(map(SHARE.match, self.cells))
        if self.reads(NO_SPEED):
            return "no time or rate"
        if self.reads(RATIO) or is_marked or (len(sides) == 2 and sides & names):
            return A_RATIO
        return A_STATISTIC if self.reads(COUNT) else None


def telling_apart(
    known: Sequence[Sequence[Hashable]], others: Mapping[Name, Sequence[Hashable]]
) -> list[Name]:
    """Return the names of those `others` that, in turn, differ between rows which are alike so far.

    `known` and the values of `others` are columns, with a cell for each row.
    """
    keys: list[Hashable] = list(zip(*known, strict=True))
    needed = []
    for name, cells in others.items():
        pairs = list(zip(keys or [()] * len(cells), cells, strict=True))
        finer = {pair: index for index, pair in enumerate(pairs)}
        if len(finer) > max(1, len(set(keys))):
            needed.append(name)
            keys = [finer[pair] for pair in pairs]
    return needed
