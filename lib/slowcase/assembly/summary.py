"""Summarize a kernel's instructions in terms that hold for both vendors."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypedDict


class Disassembly(TypedDict):
    """A kernel's machine code, summarized. Counts are of instructions in the code, not of their runs."""

    instructions: list[str]
    loads: dict[str, int]  # from global memory, by width in bytes, or "bulk"
    stores: dict[str, int]
    shared_loads: dict[str, int]
    atomics: dict[str, int]  # native ones, by opcode
    loops: list[list[str]]  # each compare-and-swap loop's instructions
    matrix: dict[str, int]
    registers: int
    shared_bytes: int  # static, except for Triton's kernels
    local_bytes: int  # the stack, where spilled registers go


@dataclass(frozen=True)
class Dialect:
    """One vendor's names for each kind of instruction, as patterns that match the start of an opcode."""

    load: str
    store: str
    shared_load: str
    atomic: str
    swap: str
    matrix: str
    width: Callable[[str], int | None]  # None for a bulk copy


def summarize(
    dialect: Dialect,
    instructions: list[str],
    jumps: Sequence[tuple[int, int]],
    usage: tuple[int, int, int],
) -> Disassembly:
    """Count a kernel's loads, stores, atomics and matrix instructions, and find its compare-and-swap loops.

    `jumps` are pairs of positions, from and to. `usage` is registers, shared bytes and local bytes.
    """
    opcodes = [re.sub(r"^@\S+ ", "", line).split()[0] for line in instructions]

    def matching(pattern: str) -> list[str]:
        return [opcode for opcode in opcodes if re.match(pattern, opcode)]

    def widths(pattern: str) -> dict[str, int]:
        counts = Counter(dialect.width(opcode) or 0 for opcode in matching(pattern))
        return {str(width or "bulk"): count for width, count in sorted(counts.items())}

    registers, shared_bytes, local_bytes = usage
    loops = {}
    native = []
    for position, opcode in enumerate(opcodes):
        around = [range(to, source + 1) for source, to in jumps if to <= position <= source]
        if re.match(dialect.swap, opcode) and around:
            span = min(around, key=len)
            loops[span] = instructions[span.start : span.stop]
        elif re.match(dialect.atomic, opcode):
            native.append(opcode)
    return Disassembly(
        instructions=instructions,
        loads=widths(dialect.load),
        stores=widths(dialect.store),
        shared_loads=widths(dialect.shared_load),
        atomics=dict(Counter(native)),
        loops=list(loops.values()),
        matrix=dict(Counter(matching(dialect.matrix))),
        registers=registers,
        shared_bytes=shared_bytes,
        local_bytes=local_bytes,
    )
