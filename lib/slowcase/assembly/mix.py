"""The costly kinds of instruction in a kernel's SASS, for when nothing has counted how often they run."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from slowcase.assembly.nvidia import INSTRUCTION_BYTES, SASS

TURNS = 8  # that a loop is taken to make
# With the instructions that each stands for. An integer division first rounds its divisor up to a float.
KINDS = {
    "fp64": (r"D(ADD|MUL|FMA|SETP|MNMX)\b|(F2F|I2F|F2I)\S*F64", 1),
    "division": (r"I2F(\.[SU]\d+)?\.RP", 20),
    "local": (r"(LDL|STL)\b", 1),
}
REARRANGES = r"(PRMT|SHFL|MOVM|STS|STSM)\b|LDS\.[US](8|16)"


class Part(NamedTuple):
    instructions: int
    share: float  # of the kernel's instructions, with those in loops counted TURNS times
    position: int  # of the innermost


def _loops(instructions: Sequence[str]) -> list[range]:
    jumps = ((at, re.search(r"\bBRA\b.* (0x\w+)$", line)) for at, line in enumerate(instructions))
    spans = (range(int(to[1], 16) // INSTRUCTION_BYTES, at + 1) for at, to in jumps if to)
    ends = {
        span.start: span for span in spans if len(span) > 1
    }  # several jumps back to one place are one loop
    return list(ends.values())


def of(instructions: Sequence[str]) -> dict[str, Part]:
    """`rearranging` is of the innermost loop with matrix instructions, and a share of that."""
    opcodes = [re.sub(r"^@\S+ ", "", line).split()[0] for line in instructions]
    loops, weights = _loops(instructions), [1] * len(opcodes)
    for loop in loops:
        for at in loop:
            weights[at] = min(TURNS**2, weights[at] * TURNS)
    found = {}
    for kind, (pattern, cost) in KINDS.items():
        if places := [at for at, opcode in enumerate(opcodes) if re.match(pattern, opcode)]:
            share = min(1.0, cost * sum(weights[at] for at in places) / sum(weights))
            found[kind] = Part(len(places), round(share, 3), max(places, key=weights.__getitem__))
    with_products = [loop for loop in loops if any(re.match(SASS.matrix, opcodes[at]) for at in loop)]
    main = min(with_products, key=len, default=range(0))
    if places := [at for at in main if re.match(REARRANGES, opcodes[at])]:
        found["rearranging"] = Part(len(places), round(len(places) / len(main), 3), places[len(places) // 2])
    return found
