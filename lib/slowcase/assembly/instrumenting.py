"""Make a copy of a kernel that counts what its warps do, and logs their addresses.

The copy runs just before the kernel itself, with the same arguments. It writes nothing to global memory,
so the program does not notice it. Only a few blocks, spread over the grid, do any work.
"""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from slowcase.assembly import ptx
from slowcase.assembly.ptx import Function, Statement

SAMPLED_BLOCKS, MOST_SHIFT, MOST_SITES = 32, 14, 6000
FUEL = 1 << 15  # turns of its loops for a thread: it may wait for a write that the copy leaves out
IS_SHARED, IS_LOCAL = 1 << 55, 1 << 54  # marks on a generic address
REFUSED = {
    r"cp\.(async|reduce\.async)\.bulk|tensormap": "TMA",
    r"mbarrier|tcgen05|setmaxnreg|(st|red)\.async": "asynchronous barriers",
    r"barrier\.cluster|mapa|multimem": "clusters",
    r"su(st|red)|discard": "surfaces",
}
STAND_INS = {"vprintf": "ret;", "__assertfail": "exit;"}  # the bodies that the copy gives these
BLOCK_NUMBER = """\
    mov.u32 block, %ctaid.z; mov.u32 other, %nctaid.y; mul.lo.u32 block, block, other;
    mov.u32 other, %ctaid.y; add.u32 block, block, other;
    mov.u32 other, %nctaid.x; mul.lo.u32 block, block, other;
    mov.u32 other, %ctaid.x; add.u32 block, block, other;"""


@dataclass
class Site:
    """A stretch of code with no branch in it, or one access to memory."""

    line: int  # in the PTX
    kind: str = ""  # of an access: load, store or atomic
    space: str = ""
    width: int = 0
    lanes: int = 32  # that give an address
    mix: Counter[tuple[str, int]] = field(
        default_factory=Counter
    )  # of a stretch: instructions by kind and line


@dataclass
class Copy:
    text: str
    variables: list[str]  # of the module, whose values it needs; "=" marks one that has an initializer
    sites: list[Site]
    scale: float  # all the blocks, over those that run
    bits: int

    @property
    def log_rows(self) -> int:
        return (MOST_SHIFT + 2) << self.bits


def _kind(statement: Statement) -> str:
    name, *rest = statement.parts
    if name in ("div", "rem") and rest[-1][0] in "su":
        is_constant = re.search(r",\s*-?\d\w*\s*$", statement.operands)
        return "" if is_constant else "wide division" if rest[-1].endswith("64") else "division"
    if "f64" not in rest or name in (
        "ld",
        "st",
        "mov",
        "selp",
        "atom",
        "red",
        "mma",
        "wmma",
        "ldu",
        "neg",
        "abs",
    ):
        return ""
    return (
        "fp64 conversion" if name == "cvt" else "fp64 division" if name in ("div", "sqrt", "rcp") else "fp64"
    )


def _access(statement: Statement) -> Site | None:
    parts, line = statement.parts, statement.line
    if parts[:2] == ["cp", "async"] and len(statement.addresses) == 2:
        return Site(line, "load", "global", int(statement.operands.split(",")[2], 0))
    if parts[0] in ("ldmatrix", "stmatrix"):
        matrices = next(int(part[1]) for part in parts if part in ("x1", "x2", "x4"))
        return Site(line, "load" if parts[0] == "ldmatrix" else "store", statement.space, 16, 8 * matrices)
    if (
        parts[:2] == ["wmma", "load"]
        and parts[-1] in ("f16", "bf16")
        and not statement.operands.endswith("]")
    ):
        return Site(line, "load", statement.space, 16)
    kind = {"ld": "load", "ldu": "load", "st": "store", "atom": "atomic", "red": "atomic"}.get(parts[0])
    if kind and statement.space not in ("param", "const", "local") and statement.addresses:
        return Site(line, kind, statement.space, statement.width)
    return None


class _Writer:
    def __init__(self, variables: set[str], stride: int) -> None:
        self.sites: list[Site] = []
        self._variables, self._stride = variables, stride

    def _address(self, statement: Statement, space: str) -> str:
        """Into `sc_at`."""
        base, offset = statement.addresses[-1]
        is_short = space == "shared" and base not in self._variables and not base[0].isdigit()
        text = f"{'cvt.u64.u32' if is_short else 'mov.b64'} sc_at, {base}; add.s64 sc_at, sc_at, {offset};"
        if space == "shared":
            text += " and.b64 sc_at, sc_at, 0xffffff;"
        if statement.parts[:2] == ["wmma", "load"]:  # as ldmatrix would read it: a row of 16 bytes a lane
            stride = statement.operands.rpartition(",")[2]
            text += " mov.u32 sc_lane, %laneid; and.b32 sc_row, sc_lane, 15;"
            text += f" mul.lo.u32 sc_row, sc_row, {stride};"
            text += " and.b32 sc_lane, sc_lane, 16; mad.lo.u32 sc_row, sc_row, 2, sc_lane;"
            text += " mad.wide.u32 sc_at, sc_row, 1, sc_at;"
        return text

    def _logged(self, statement: Statement, site: Site) -> str:
        logs = sum(bool(one.kind) for one in self.sites)
        text = self._address(statement, site.space)
        for space, mark in () if site.space else (("shared", IS_SHARED), ("local", IS_LOCAL)):
            text += f" isspacep.{space} sc_is_{space}, sc_at;"
            text += f" selp.b64 sc_{space}, {mark}, 0, sc_is_{space};"
        if not site.space:
            text += " or.b64 sc_at, sc_at, sc_shared; or.b64 sc_at, sc_at, sc_local;"
        self.sites.append(site)
        call = f"call slowcase_log, ({len(self.sites) - 1}, sc_mask, <log {logs}>, sc_at);"
        return f"{text} {statement.guard} activemask.b32 sc_mask; {statement.guard} {call}"

    def _harmless(self, statement: Statement) -> str:
        """A write to global memory is left out, and an atomic there only reads."""
        name, plain = statement.parts[0], f"{statement.opcode} {statement.operands};"
        if name == "trap":
            return f"{statement.guard} exit;"
        writes = name in ("st", "atom", "red") or statement.parts[:2] == ["wmma", "store"]
        if not writes or statement.space not in ("", "global"):
            return statement.text
        target, reading = statement.operands.partition(",")[0].strip(), ""
        if name == "atom" and target[0] not in "{_" and statement.width <= 8:
            base, offset = statement.addresses[0]
            reading = f"ld.b{8 * statement.width} {target}, [{base}+{offset}];"
        if statement.space:
            return reading and f"{statement.guard} {reading.replace('ld.', 'ld.global.')}"
        text = f"{self._address(statement, '')} isspacep.global sc_far, sc_at; not.pred sc_near, sc_far;"
        if statement.guard:
            for side in ("sc_far", "sc_near"):
                text += (
                    f" setp.ne.and.u32 sc_on, 1, 0, {statement.guard[1:]}; and.pred {side}, {side}, sc_on;"
                )
        return f"{text} @sc_near {plain}" + (reading and f" @sc_far {reading}")

    def function(self, function: Function, threads: int) -> str:
        head = function.head
        lines = [
            ".reg .b64 sc_at, sc_shared, sc_local; .reg .b32 sc_fuel, sc_mask, sc_turn, sc_lane, sc_row;",
            f".reg .pred sc_on, sc_far, sc_near, sc_is_shared, sc_is_local; mov.u32 sc_fuel, {FUEL};",
        ]
        if function.is_kernel:  # counting takes registers, and the block must still fit
            head = (
                re.sub(r"\.(maxntid|reqntid|minnctapersm|maxnreg)[\s\d,]+", "", head) + f" .maxntid {threads}"
            )
            lines.append(f"{{ .reg .b32 block, other;\n{BLOCK_NUMBER} rem.u32 block, block, {self._stride};")
            lines.append(f"setp.ne.u32 sc_on, block, {self._stride // 2}; @sc_on exit; }}")
        targets = {statement.operands for statement in function.body if statement.opcode.startswith("bra")}
        stretch, labels = None, set[str]()
        for statement in function.body:
            if not statement.opcode:
                labels.add(statement.label)
                stretch = None if statement.label in targets else stretch
                lines.append(statement.text)
                continue
            if stretch is None:
                self.sites.append(stretch := Site(statement.line))
                lines.append("activemask.b32 sc_mask;")
                lines.append(f"call (sc_turn), slowcase_count, ({len(self.sites) - 1}, sc_mask);")
            stretch.mix[_kind(statement), statement.line] += statement.space != "param"
            if site := _access(statement):
                lines.append(self._logged(statement, site))
            if statement.parts[0] == "bra" and statement.operands in labels:
                lines.append("sub.u32 sc_fuel, sc_fuel, 1; setp.eq.u32 sc_on, sc_fuel, 0; @sc_on exit;")
            lines.append(self._harmless(statement))
            stretch = None if statement.parts[0] in ("bra", "brx", "ret", "exit") else stretch
        return "\n".join([head, "{", *lines])


def _refuse(functions: list[Function]) -> None:
    for function in functions:
        if not function.body and function.name not in STAND_INS:
            raise ValueError(f"it calls {function.name}")
        if "cluster" in function.head.rpartition(")")[2]:
            raise ValueError("it uses clusters")
        for statement in function.body:
            if statement.parts[0] == "call" and not any(one.name in statement.operands for one in functions):
                raise ValueError("it calls through a pointer")
            for pattern, what in REFUSED.items():
                if re.match(pattern, statement.opcode):
                    raise ValueError(f"it uses {what}")


def _stride(blocks: int) -> int:
    """Odd, so that the blocks that run do not all lie in one column of the grid."""
    return blocks // SAMPLED_BLOCKS | 1


def counting_copy(text: str, kernel: str, blocks: int, threads: int) -> Copy:
    """Raises a ValueError that says why there can be none."""
    pieces = ptx.parse(text)
    _refuse(functions := ptx.reachable(pieces, kernel))
    writer = _Writer({found[2] for found in ptx.VARIABLE.finditer(text)}, stride := _stride(blocks))
    written = []
    for piece in pieces:
        if isinstance(piece, str):
            written.append(piece)
        elif piece.name in STAND_INS:
            written.append(f"{piece.head.removeprefix('.extern')} {{ {STAND_INS[piece.name]} }}")
        elif not piece.body:
            written += [] if piece.is_kernel else [f"{piece.head};"]
        elif any(piece is function for function in functions):
            written.append(writer.function(piece, threads))
        elif not piece.is_kernel:
            written.append("\n".join([piece.head, "{", *(statement.text for statement in piece.body)]))
    if len(sites := writer.sites) > MOST_SITES:
        raise ValueError(f"it has over {MOST_SITES:,} branches and accesses")
    logs, used = (
        sum(bool(site.kind) for site in sites),
        " ".join(s.operands for f in functions for s in f.body),
    )
    between = " ".join(piece for piece in pieces if isinstance(piece, str))
    variables = [
        "=" * ("=" in rest) + name
        for space, name, rest in ptx.VARIABLE.findall(between)
        if space in ("global", "const") and re.search(rf"(?<![\w$]){re.escape(name)}(?![\w$])", used)
    ]
    copy = Copy(
        "", variables, sites, blocks / len(range(stride // 2, blocks, stride)), 5 if logs <= 64 else 2
    )
    helpers = Path(__file__).with_name("counting.ptx").read_text()
    words = 32 * (len(sites) + logs * copy.log_rows)
    helpers = helpers.format(
        words=words, bits=copy.bits, most_shift=MOST_SHIFT, stride=stride, block_number=BLOCK_NUMBER
    )
    text = re.sub(
        r"<log (\d+)>", lambda found: str(len(sites) + int(found[1]) * copy.log_rows), "\n".join(written)
    )
    text = re.sub(rf"\b({'|'.join(STAND_INS)})\b", r"slowcase_\1", text)
    copy.text = re.sub(r"\.address_size 64", lambda found: f"{found[0]}\n{helpers}", text, count=1)
    return copy
