"""The PTX and the source lines that a binary may hold beside its machine code."""

import re
import struct
from pathlib import Path
from typing import NamedTuple

from slowcase.assembly import nvidia

EMBEDDED_PTX = ".nv_debug_ptx_txt"
MOST_SEARCHED_BYTES = (
    200 << 20
)  # cuobjdump takes a minute over torch's library, which has no PTX for its cards
LIBRARY_CODE = re.compile(r"/include/|/triton/language/|/triton_helpers")


class Lines(NamedTuple):
    """Places in the source, such as mine.cu:12."""

    of_instructions: dict[int, str]  # by position in the SASS
    of_ptx: dict[int, str]

    def near(self, ptx_line: int) -> str:
        """The optimizer leaves no instruction for many a line of PTX."""
        return self.of_ptx[min(self.of_ptx, key=lambda line: abs(line - ptx_line))] if self.of_ptx else ""


def embedded_ptx(cubin: bytes) -> str | None:
    """A cubin that was built with line information has it in a section of its ELF file."""
    (table,), (size, count, names) = (
        struct.unpack_from("<Q", cubin, 0x28),
        struct.unpack_from("<3H", cubin, 0x3A),
    )
    sections = [struct.unpack_from("<I20xQQ", cubin, table + size * number) for number in range(count)]
    for name, start, length in sections:
        if cubin.startswith(EMBEDDED_PTX.encode(), sections[names][1] + name):
            return cubin[start : start + length].replace(b"\0", b"\n").decode(errors="replace")
    return None


def ptx_in_program(program: Path, symbol: str, arch: str) -> str | None:
    """From an executable or library: the newest that the card can run."""
    if not program.is_file() or program.stat().st_size > MOST_SEARCHED_BYTES:
        return None
    found = {}
    for part in re.split(r"\nFatbin \w+ code:", nvidia.cuobjdump(program, "-ptx")):
        target = re.search(r"\.target\s+sm_(\d+)", part)
        if (
            target
            and int(target[1]) <= int(arch[3:])
            and re.search(rf"\.entry\s+{re.escape(symbol)}\b", part)
        ):
            found[int(target[1])] = part[part.index(".version") :]
    return found[max(found)] if found else None


def source_lines(cubin: Path, symbol: str) -> Lines:
    """Of a cubin with line information. Code from a library's header counts for the line that calls it."""
    listing = nvidia.run_tool("nvdisasm", cubin, "-c", "-gi", "-gp").partition(f"\n.text.{symbol}:")[2]
    lines, place, is_settled = Lines({}, {}), "", False
    for file, line, address in re.findall(
        r'//## File "(.*?)", line (\d+)|/\*(\w{4,})\*/', listing.partition("\n.text.")[0]
    ):
        if address:
            lines.of_instructions[int(address, 16) // nvidia.INSTRUCTION_BYTES], is_settled = place, False
        elif file.startswith(EMBEDDED_PTX):
            lines.of_ptx.setdefault(int(line), place)
        elif not is_settled:  # the innermost comes first
            place, is_settled = f"{Path(file).name}:{line}", not LIBRARY_CODE.search(file)
    return lines
