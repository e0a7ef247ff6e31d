"""Find the costly kinds of instruction in a kernel's SASS, where nothing has counted how often they run."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from slowcase.assembly.nvidia import INSTRUCTION_BYTES, SASS

TURNS = 8  # that a loop is taken to make
MOST_WEIGHT = TURNS**2  # loops count only two deep
# Each kind's pattern, and the number of instructions that one match stands for. An integer division is
# known by its first step, which rounds the divisor up to a float.
KINDS = {
    "fp64": (r"D(ADD|MUL|FMA|SETP|MNMX)\b|(F2F|I2F|F2I)\S*F64", 1),
    "division": (r"I2F(\.[SU]\d+)?\.RP", 20),
    "local": (r"(LDL|STL)\b", 1),
}
REARRANGES = r"(PRMT|SHFL|MOVM|STS|STSM)\b|LDS\.[US](8|16)"


class Part(NamedTuple):
    """How much of a kernel is of one kind of instruction."""

    instructions: int
    share: float  # of the kernel's instructions, with those in loops counted TURNS times
    position: int  # of an instruction of this kind in the innermost loop


def _loops(instructions: Sequence[str]) -> list[range]:
    """Return the positions that each loop spans. Several jumps back to one place are one loop."""
    by_start = {}
    for at, line in enumerate(instructions):
        if jump := re.search(r"\bBRA\b.* (0x\w+)$", line):
            start = int(jump[1], 16) // INSTRUCTION_BYTES
            if start < at:
                by_start[start] = range(start, at + 1)
    return list(by_start.values())


def of(instructions: Sequence[str]) -> dict[str, Part]:
    """Return the part of the kernel that each of the KINDS takes, if it has any.

    One more kind, "rearranging", is counted only in the innermost loop with matrix instructions, and its
    share is of that loop.
    """
    opcodes = [re.sub(r"^@\S+ ", "", line).split()[0] for line in instructions]
    loops = _loops(instructions)
    weights = [1] * len(opcodes)
    for loop in loops:
        for at in loop:
            weights[at] = min(MOST_WEIGHT, weights[at] * TURNS)
    parts = {}
    for kind, (pattern, cost) in KINDS.items():
        if places := [at for at, opcode in enumerate(opcodes) if re.match(pattern, opcode)]:
            share = min(1.0, cost * sum(weights[at] for at in places) / sum(weights))
            parts[kind] = Part(len(places), round(share, 3), max(places, key=weights.__getitem__))
    matmul_loops = [loop for loop in loops if any(re.match(SASS.matrix, opcodes[at]) for at in loop)]
    main_loop = min(matmul_loops, key=len, default=range(0))
    if places := [at for at in main_loop if re.match(REARRANGES, opcodes[at])]:
        share = len(places) / len(main_loop)
        parts["rearranging"] = Part(len(places), round(share, 3), places[len(places) // 2])
    return parts
