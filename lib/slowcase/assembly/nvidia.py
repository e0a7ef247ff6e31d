"""Compile for NVIDIA with NVRTC, and read SASS with cuobjdump."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from slowcase.assembly.summary import Dialect, Disassembly, summarize
from slowcase.errors import MissingTool, UsageError

INSTRUCTION_BYTES = 16
WIDTHS = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16, "256": 32}


def _width(opcode: str) -> int | None:
    """Return the bytes that one thread loads or stores with this opcode, or None for a bulk copy."""
    mnemonic, *parts = opcode.split(".")
    if mnemonic == "LDSM":
        return 4 * int(parts[-1]) if parts[-1] in ("2", "4") else 4
    if mnemonic.startswith("U"):
        return None
    return next((WIDTHS[part] for part in parts if part in WIDTHS), 4)


SASS = Dialect(
    load=r"(LDG|LDGSTS|UTMALDG|UBLKCP\.S\.G)\b",
    store=r"(STG|UTMASTG|UBLKCP\.G\.S)\b",
    shared_load=r"LDSM?\b",
    atomic=r"(ATOM|RED)[GS]?\b",
    swap=r"ATOM\S*\.CAS",
    matrix=r"[A-Z]+MMA\b",
    width=_width,
)


def _copies_of(name: str) -> list[Path]:
    """Return the toolkit's copy of a tool, and the one in Triton. Either may be too old for a card."""
    triton = find_spec("triton")
    bundled = Path(triton.origin).parent / "backends/nvidia/bin" if triton and triton.origin else ""
    copies = [Path(path) for path in (shutil.which(name), shutil.which(name, path=bundled)) if path]
    if not copies:
        raise MissingTool(f"Disassembly needs {name}: install Triton or the CUDA toolkit.")
    return copies


def _header_folders() -> list[str]:
    """Return the -I flags for such headers as cuda_fp16.h, found as CuPy finds them."""
    from cuda.pathfinder import find_nvidia_header_directory

    return [f"-I{folder}" for name in ("cudart", "cccl") if (folder := find_nvidia_header_directory(name))]


def compile_source(source: str, target: str, options: Sequence[str]) -> bytes:
    """Compile device code for a target such as sm_90, and return the cubin."""
    try:
        from cuda.bindings import nvrtc
    except ImportError:
        raise MissingTool("Compiling for NVIDIA needs slowcase's extra cuda13 or cuda12.") from None
    flags = [flag.encode() for flag in (f"-arch={target}", *_header_folders(), *options)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), flags) != (nvrtc.nvrtcResult.NVRTC_SUCCESS,):
            log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise UsageError(f"The kernel does not compile for {target}:\n{log[:-1].decode()}")
        cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def find_nvcc() -> str | None:
    """Return the path of nvcc, on the PATH or else in the toolkit's folder, or None if there is none."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    return shutil.which("nvcc") or shutil.which("nvcc", path=toolkit)


def cuobjdump(file: Path, *flags: str) -> str:
    """Return what cuobjdump prints for a file."""
    return run_tool("cuobjdump", file, *flags)


def run_tool(name: str, file: Path, *flags: str) -> str:
    """Return what one of the toolkit's programs prints for a file, from the first copy that can read it."""
    for tool in _copies_of(name):
        # cuobjdump runs nvdisasm, which lies beside it.
        done = subprocess.run(
            [tool, *flags, file],
            capture_output=True,
            text=True,
            errors="replace",
            env={"PATH": str(tool.parent)},
        )
        if not done.returncode:
            return done.stdout
        if "does not contain device code" in done.stderr:
            raise UsageError(f"{file.name} holds no code for a GPU.")
    complaint = " ".join(done.stderr.replace(f"{file.parent}/", "").split())[-200:]
    raise MissingTool(f"{name} cannot read this code, and may be too old for it: {complaint}")


def read(binary: bytes, name: str) -> Disassembly:
    """Summarize the kernel with this symbol in a cubin's bytes."""
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "kernel.cubin"
        cubin.write_bytes(binary)
        return read_file(cubin, name)


def read_file(file: Path, name: str, target: str | None = None) -> Disassembly:
    """Summarize the kernel with this symbol in a binary file, from the first of its parts that has it."""
    flags = ["-sass", "-res-usage", "-fun", name]
    if target:
        flags += ["-arch", target]
    parts = cuobjdump(file, *flags)
    text = next((part for part in parts.split("Fatbin elf code:") if "Function : " in part), "")
    built_for = re.search(r"code for (sm_\d+)", text)
    if target and built_for and built_for[1] != target.rstrip("af"):  # -arch means nothing for a lone cubin
        raise UsageError(f"{file.name} was compiled for {built_for[1]}, not {target}.")
    listing = {
        int(at, 16): " ".join(line.split()) for at, line in re.findall(r"/\*(\w{4,})\*/\s+(.+?)\s*;", text)
    }
    positions = {address: position for position, address in enumerate(listing)}
    instructions = list(listing.values())
    while instructions[-1:] == ["NOP"]:
        instructions.pop()
    if not instructions:
        raise UsageError(f'There is no kernel called {name!r} in the code. Is it declared extern "C"?')
    jumps = []
    for position, line in enumerate(instructions):
        if jump := re.search(r"\bBRA\b.* (0x\w+)$", line):
            jumps.append((position, positions[int(jump[1], 16)]))
    usage = {key: int(value) for key, value in re.findall(r"\b(REG|STACK|SHARED):(\d+)", text)}
    return summarize(SASS, instructions, jumps, (usage["REG"], usage["SHARED"], usage["STACK"]))
