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
SPACES = ("global", "shared", "local", "param", "const")
DEFAULT_BITS = 32  # of an opcode that names no type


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
        """The opcode's parts between its dots, each without a qualifier such as ::cta."""
        return [part.partition("::")[0] for part in self.opcode.split(".")]

    @property
    def space(self) -> str:
        """The state space that the opcode names, which is empty for a generic address."""
        return next((part for part in self.parts if part in SPACES), "")

    @property
    def width(self) -> int:
        """The bytes that one thread loads or stores."""
        bits = DEFAULT_BITS
        for part in self.parts:
            if data_type := BITS.fullmatch(part):
                bits = int(data_type[1])
                if data_type[2]:  # a packed pair, such as f16x2
                    bits *= 2
                break
        elements = next((int(part[1]) for part in self.parts if part in ("v2", "v4", "v8")), 1)
        return bits // 8 * elements

    @property
    def addresses(self) -> list[tuple[str, int]]:
        """The operands in brackets, each as a register or variable and an offset."""
        bracketed = re.findall(r"\[\s*([%\w$]+)\s*(?:\+\s*(-?\w+))?\s*\]", self.operands)
        return [(base, int(offset or "0", 0)) for base, offset in bracketed]


class Function(NamedTuple):
    """A kernel or a device function. `head` is its text up to the opening brace."""

    name: str
    is_kernel: bool
    head: str
    body: list[Statement]  # empty for a declaration


def _statements(text: str, start: int, line: int) -> Iterator[tuple[Statement, int]]:
    """Yield each statement and where it ends, from `start` to the brace that closes the function."""
    depth = 1
    while depth:
        match = STATEMENT.match(text, start)
        if not match:
            raise ValueError(f"line {line} of its PTX is not understood")
        written = match[0].lstrip()
        start = match.end()
        line += match[0].count("\n")
        if written == "{":
            depth += 1
        elif written == "}":
            depth -= 1
        yield Statement(written, line, *(part.strip() for part in match.groups(""))), start


def _without_comments(text: str) -> str:
    """Remove the comments but for their line breaks, so that lines keep their numbers."""

    def kept(match: re.Match[str]) -> str:
        is_string = match[0].startswith('"')
        return match[0] if is_string else "\n" * match[0].count("\n")

    return COMMENT.sub(kept, text)


def parse(text: str) -> list[str | Function]:
    """Return the functions and the text between them, in their order."""
    text = _without_comments(text)
    pieces: list[str | Function] = []
    position = 0
    line = 1
    while head := HEAD.search(text, position):
        pieces.append(text[position : head.start()])
        line += text.count("\n", position, head.end())
        position = head.end()
        body = []
        if head[0].endswith("{"):
            for statement, end in _statements(text, position, line):
                body.append(statement)
                position = end
            line = body[-1].line
        pieces.append(Function(name=head[2], is_kernel=head[1] == "entry", head=head[0][:-1], body=body))
    return [*pieces, text[position:]]


def reachable(pieces: list[str | Function], kernel: str) -> list[Function]:
    """Return the kernel, and then the functions that it may call."""
    functions = [piece for piece in pieces if isinstance(piece, Function)]
    # Definitions are sorted last, so that they replace the declarations of the same name.
    functions.sort(key=lambda function: bool(function.body))
    by_name = {function.name: function for function in functions}
    if kernel not in by_name:
        raise ValueError("its PTX does not hold it")
    reached = [by_name.pop(kernel)]
    for function in reached:  # which grows on the way
        words = set(re.findall(r"[\w$]+", " ".join(statement.operands for statement in function.body)))
        reached += [by_name.pop(name) for name in sorted(words & by_name.keys())]
    return reached
