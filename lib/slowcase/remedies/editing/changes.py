"""The changes that are to be made to one file. A statement is known by the number of its first line."""

from dataclasses import dataclass, field

CallEnd = tuple[int, int]  # the line and the column, in bytes, at which a call ends


@dataclass
class Extraction:
    """Consecutive statements that become a function, and a call of it."""

    first: int
    last: int
    deferred: list[int]  # statements among them that stay where they are, after the call
    anchor: int  # the statement before which the function is defined
    header: str  # its decorator and its `def` line
    call: str
    outputs: list[str]  # the variables that the call assigns
    results: list[str]  # what the function returns for those
    returns_last_value: bool  # whether the last statement's value is returned too, and assigned outside


@dataclass
class Wrapping:
    """Consecutive statements that go into a `with` block."""

    first: int
    last: int
    header: str


@dataclass
class Changes:
    """All the changes to one file."""

    imports: list[str] = field(default_factory=list)
    setup: list[str] = field(default_factory=list)  # lines that follow the imports
    keywords: dict[CallEnd, dict[str, str]] = field(default_factory=dict)
    direct_calls: set[CallEnd] = field(default_factory=set)  # such as checkpoint(f, x), which becomes f(x)
    before: dict[int, list[str]] = field(default_factory=dict)
    after: dict[int, list[str]] = field(default_factory=dict)
    removed: set[int] = field(default_factory=set)
    wrappings: list[Wrapping] = field(default_factory=list)
    extractions: list[Extraction] = field(default_factory=list)
