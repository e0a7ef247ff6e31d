"""Compile CUDA source as HIP for AMD with clang, and read its assembly. This needs no ROCm."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from slowcase.assembly.summary import Dialect, Disassembly, summarize
from slowcase.errors import MissingTool, UsageError

PRELUDE = Path(__file__).with_name("hip.h")
OLDEST_CLANG = 17  # gfx942 came with it
NEWEST_CLANG = 30
WIDTHS = {"byte": 1, "short": 2, "dword": 4}


def _width(opcode: str) -> int:
    """Return the bytes that one thread loads or stores with this opcode."""
    if named := re.search(r"(byte|short|dword)(?:x(\d))?", opcode):
        return WIDTHS[named[1]] * int(named[2] or 1)
    bits = re.findall(r"_[bui](\d+)", opcode)
    return int(bits[0]) // 8 if bits else 4


GCN = Dialect(
    load=r"(global|buffer|flat)_load",
    store=r"(global|buffer|flat)_store",
    shared_load=r"ds_(read|load)",
    atomic=r"(global|buffer|flat)_atomic|ds_(add|sub|min|max|and|or|xor|inc|dec|cmpst|wrxchg|storexchg|pk_add)",
    swap=r"\w+_atomic_cmpswap|ds_cmpst",
    matrix=r"v_(mfma|wmma|smfmac)",
    width=_width,
)


def clang() -> tuple[str, str]:
    """Return the path and version of a clang that is new enough, or raise MissingTool."""
    rocm = Path(os.environ.get("ROCM_PATH", "/opt/rocm")) / "llvm/bin/clang"
    versioned = (f"clang-{major}" for major in range(NEWEST_CLANG, OLDEST_CLANG - 1, -1))
    for path in filter(None, map(shutil.which, (str(rocm), *versioned, "clang"))):
        version = subprocess.run([path, "-dumpversion"], capture_output=True, text=True).stdout.strip()
        if version[:2].isdigit() and int(version[:2]) >= OLDEST_CLANG:
            return path, version
    raise MissingTool(f"Compiling for AMD needs clang {OLDEST_CLANG} or newer, such as Debian's clang-19.")


def compile_source(source: str, target: str, options: Sequence[str]) -> str:
    """Compile the source for a target such as gfx942, and return its assembly."""
    flags = ["-xhip", "-std=c++17", "-O3", "--cuda-device-only", "-nogpuinc", "-nogpulib", "-w"]
    command = [clang()[0], *flags, f"--offload-arch={target}", "-include", str(PRELUDE), *options]
    done = subprocess.run([*command, "-S", "-o-", "-"], input=source, capture_output=True, text=True)
    if done.returncode:
        raise UsageError(f"The kernel does not compile for {target}:\n{done.stderr}")
    return done.stdout


def read(assembly: str, name: str) -> Disassembly:
    """Summarize the kernel with this symbol in the compiler's assembly."""
    # The code comes first, and then the compiler's comments on its resources.
    kernel = re.search(rf"^{re.escape(name)}:.*?\n(.*?)^\.Lfunc_end(.*?; Occupancy:)", assembly, re.S | re.M)
    if not kernel:
        raise UsageError(f'There is no kernel called {name!r} in the code. Is it declared extern "C"?')
    code, resources = kernel.groups()
    instructions: list[str] = []
    labels = {}
    for commented in code.splitlines():
        line = " ".join(commented.partition(";")[0].split())
        if line.endswith(":"):
            labels[line[:-1]] = len(instructions)
        elif line and not line.startswith("."):
            instructions.append(line)
    last_words = (line.split()[-1] for line in instructions)
    jumps = [(position, labels[word]) for position, word in enumerate(last_words) if word in labels]
    usage = {key: int(value) for key, value in re.findall(r"^; (\w+): (\d+)", resources, re.M)}
    registers = usage.get("TotalNumVgprs", usage["NumVgprs"])
    return summarize(GCN, instructions, jumps, (registers, usage["LDSByteSize"], usage["ScratchSize"]))
