"""Take PTX apart into functions and statements."""

import re
from collections.abc import Iterator
from typing import NamedTuple

COMMENT = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?\*/', re.DOTALL)
HEAD = re.compile(r"(?:\.(?:visible|weak|extern)\s+)*\.(entry|func)\s*(?:\([^)]*\)\s*)?([\w$]+)[^{;]*[{;]")
STATEMENT = re.compile(
    r"\s*(?:(?P<label>[\w$]+)\s*:(?!:)|[{}]|\.loc\b[^\n]*|\.[^;]*;"
    r"|(?P<guard>@!?[%\w$]+\s)?\s*(?P<opcode>[a-z][\w.:]*)(?P<operands>[^;]*);)"
)
VARIABLE = re.compile(
    r"\.(global|const|shared|local)\s(?:\s*\.\w+(?:\s+\d+|\([^;]*?\)+)?)+\s+([\w$]+)([^;]*);"
)
BITS = re.compile(r"(?:[usbf]|bf)(\d+)(x2)?")


class Statement(NamedTuple):
    """An instruction, or else a label, a brace or a directive."""

    text: str
    line: int
    label: str = ""
    guard: str = ""  # such as @%p1
    opcode: str = ""
    operands: str = ""

    @property
    def parts(self) -> list[str]:
        return [part.partition("::")[0] for part in self.opcode.split(".")]

    @property
    def space(self) -> str:
        """Empty for a generic address."""
        return next((p for p in self.parts if p in ("global", "shared", "local", "param", "const")), "")

    @property
    def width(self) -> int:
        """The bytes that one thread loads or stores."""
        bits = next(
            (int(found[1]) * (2 if found[2] else 1) for found in map(BITS.fullmatch, self.parts) if found), 32
        )
        return bits // 8 * next((int(part[1]) for part in self.parts if part in ("v2", "v4", "v8")), 1)

    @property
    def addresses(self) -> list[tuple[str, int]]:
        """Each a register or variable, and an offset."""
        found = re.findall(r"\[\s*([%\w$]+)\s*(?:\+\s*(-?\w+))?\s*\]", self.operands)
        return [(base, int(offset or "0", 0)) for base, offset in found]


class Function(NamedTuple):
    name: str
    is_kernel: bool
    head: str
    body: list[Statement]  # empty for a declaration


def _statements(text: str, start: int, line: int) -> Iterator[tuple[Statement, int]]:
    """Up to the brace that closes the function, each with where it ends."""
    depth = 1
    while depth:
        if not (found := STATEMENT.match(text, start)):
            raise ValueError(f"line {line} of its PTX is not understood")
        own, start = found[0].lstrip(), found.end()
        line += found[0].count("\n")
        depth += {"{": 1, "}": -1}.get(own, 0)
        yield Statement(own, line, *(part.strip() for part in found.groups(""))), start


def parse(text: str) -> list[str | Function]:
    """The functions, and the text between them."""
    text = COMMENT.sub(lambda found: found[0] if found[0][0] == '"' else "\n" * found[0].count("\n"), text)
    pieces: list[str | Function] = []
    position, line = 0, 1
    while head := HEAD.search(text, position):
        pieces.append(text[position : head.start()])
        line += text.count("\n", position, head.end())
        body = list(_statements(text, head.end(), line)) if head[0].endswith("{") else []
        pieces.append(Function(head[2], head[1] == "entry", head[0][:-1], [one for one, _ in body]))
        position, line = (body[-1][1], body[-1][0].line) if body else (head.end(), line)
    return [*pieces, text[position:]]


def reachable(pieces: list[str | Function], kernel: str) -> list[Function]:
    """The kernel first, and then the functions that it may call."""
    functions = [piece for piece in pieces if isinstance(piece, Function)]
    by_name = {function.name: function for function in sorted(functions, key=lambda one: bool(one.body))}
    if kernel not in by_name:
        raise ValueError("its PTX does not hold it")
    found = [by_name.pop(kernel)]
    for function in found:
        words = set(re.findall(r"[\w$]+", " ".join(statement.operands for statement in function.body)))
        found += [by_name.pop(name) for name in sorted(words & by_name.keys())]
    return found
