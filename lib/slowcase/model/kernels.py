"""A kernel's launches in one shape, with what was seen inside it."""

from dataclasses import dataclass, field


@dataclass
class Limits:
    """What bounds the blocks that run on a GPU at once. The sizes are those of one SM."""

    sms: int
    threads: int
    registers: int
    shared_bytes: int
    mhz: int = 0
    capability: int = 0  # such as 90


@dataclass
class Costly:
    """The instructions of one costly kind in a kernel's machine code."""

    instructions: int
    share: float  # of all the instructions, with those in loops counted several times


@dataclass
class Code:
    """A summary of a kernel's machine code. It counts instructions, and not how often they run."""

    instructions: int
    loads: dict[str, int]  # from global memory, by width in bytes, or "bulk"
    stores: dict[str, int]
    shared_loads: dict[str, int]
    atomics: dict[str, int]  # native ones, by opcode
    swap_loops: int  # compare-and-swap loops
    matrix: dict[str, int]  # tensor core instructions, by opcode
    registers: int
    shared_bytes: int
    local_bytes: int
    costly: dict[str, Costly] = field(default_factory=dict)  # by the kinds of assembly/mix.py


@dataclass
class Kernel:
    """All of a step's launches of one kernel in one shape."""

    name: str  # the short one
    count: int
    us: float
    blocks: int
    threads: int
    registers: int
    shared_bytes: int
    full_name: str = ""
    code: Code | None = None
    counts: dict[str, float] | None = None  # of what one launch's warps do: see assembly/patterns.py
    lines: dict[str, str] = field(default_factory=dict)  # the source line with most of each count or kind
    unmeasured: str = ""  # why it has no counts
