"""Find the PTX and the source lines that a binary may hold beside its machine code."""

import re
import struct
from pathlib import Path
from typing import NamedTuple

from slowcase.assembly import nvidia

EMBEDDED_PTX = ".nv_debug_ptx_txt"
# cuobjdump takes a minute over torch's library, which has no PTX for its cards.
MOST_SEARCHED_BYTES = 200 << 20
# Offsets in the header of a 64-bit ELF file.
SECTION_TABLE_AT = 0x28  # e_shoff
SECTION_SIZES_AT = 0x3A  # e_shentsize, e_shnum and e_shstrndx
LIBRARY_CODE = re.compile(r"/include/|/triton/language/|/triton_helpers")


class Lines(NamedTuple):
    """Places in the source, such as mine.cu:12."""

    of_instructions: dict[int, str]  # by position in the SASS
    of_ptx: dict[int, str]  # by line of the PTX

    def near(self, ptx_line: int) -> str:
        """Return the place of the nearest line of PTX that has one, or an empty string.

        The optimizer leaves no instruction for many a line of PTX, and such a line has no place.
        """
        if not self.of_ptx:
            return ""
        nearest = min(self.of_ptx, key=lambda line: abs(line - ptx_line))
        return self.of_ptx[nearest]


def embedded_ptx(cubin: bytes) -> str | None:
    """Return the PTX in a cubin's ELF file, which has a section for it if built with line information."""
    (table,) = struct.unpack_from("<Q", cubin, SECTION_TABLE_AT)
    entry_bytes, count, names_section = struct.unpack_from("<3H", cubin, SECTION_SIZES_AT)
    # Each section's entry gives the offset of its name, its start and its length.
    sections = [struct.unpack_from("<I20xQQ", cubin, table + entry_bytes * number) for number in range(count)]
    for name_offset, start, length in sections:
        _, names_start, _ = sections[names_section]
        if cubin.startswith(EMBEDDED_PTX.encode(), names_start + name_offset):
            return cubin[start : start + length].replace(b"\0", b"\n").decode(errors="replace")
    return None


def ptx_in_program(program: Path, symbol: str, arch: str) -> str | None:
    """Return the newest PTX with this kernel, in an executable or library, that a card of `arch` can run."""
    if not program.is_file() or program.stat().st_size > MOST_SEARCHED_BYTES:
        return None
    by_target = {}
    for part in re.split(r"\nFatbin \w+ code:", nvidia.cuobjdump(program, "-ptx")):
        target = re.search(r"\.target\s+sm_(\d+)", part)
        if not target or int(target[1]) > int(arch[len("sm_") :]):
            continue
        if re.search(rf"\.entry\s+{re.escape(symbol)}\b", part):
            by_target[int(target[1])] = part[part.index(".version") :]
    return by_target[max(by_target)] if by_target else None


def source_lines(cubin: Path, symbol: str) -> Lines:
    """Return where a kernel's instructions stand in its source, from a cubin with line information.

    Code from a library's header counts for the line that calls it.
    """
    listing = nvidia.run_tool("nvdisasm", cubin, "-c", "-gi", "-gp")
    kernel = listing.partition(f"\n.text.{symbol}:")[2].partition("\n.text.")[0]
    lines = Lines({}, {})
    place = ""
    is_settled = False
    for file, line, address in re.findall(r'//## File "(.*?)", line (\d+)|/\*(\w{4,})\*/', kernel):
        if address:
            lines.of_instructions[int(address, 16) // nvidia.INSTRUCTION_BYTES] = place
            is_settled = False
        elif file.startswith(EMBEDDED_PTX):
            lines.of_ptx.setdefault(int(line), place)
        elif not is_settled:  # of inlined calls, the innermost comes first
            place = f"{Path(file).name}:{line}"
            is_settled = not LIBRARY_CODE.search(file)
    return lines
