"""Disassemble one kernel out of a file: CUDA source, a cubin, a shared library or an executable."""

import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from slowcase.assembly import amd, nvidia
from slowcase.assembly.summary import Disassembly
from slowcase.errors import UsageError
from slowcase.model.trace import demangled

SOURCES = (".cu", ".cuh", ".hip")
# The licence of NVIDIA's closed libraries forbids disassembly. The second pattern finds their kernels where
# a program has linked them in.
CLOSED_FILES = r"lib(cublas|cudnn|cufft|cusparse|cusolver|curand|cutensor|cudss|npp|nvjpeg|nvinfer)"
CLOSED_KERNELS = (
    r"nvjet_|_xmma_|^(maxwell|volta|turing|ampere)_\w*(gemm|cudnn)|^_ZN\d+(cudnn|cublasLt|cusparse)"
    r"|cublasGemv|cublasDot|cublasSplitK|\d(regular|vector)_fft|\dgen_sequenced|\dcutlass_\d+_"
)
CLOSED = "is NVIDIA's closed code, which slowcase does not disassemble"
MOST_LISTED = 10


def _choose(symbols: Sequence[str], wanted: str | None, path: Path) -> str:
    """Return the one symbol that `wanted` means: by the symbol, by its whole name, or by any part of that."""
    names = {symbol: demangled(symbol) for symbol in symbols}
    if wanted in names:
        return wanted
    matches = []
    if wanted:
        whole_name = re.compile(rf"(^|[ :]){re.escape(wanted)}[<(]")
        matches = [symbol for symbol, name in names.items() if whole_name.search(name)]
    if not matches:
        part = (wanted or "").replace(" ", "")
        matches = [symbol for symbol, name in names.items() if part in name.replace(" ", "")]
    if len(matches) == 1:
        return matches[0]
    listed = [f"\n  {names[symbol][:200]}" for symbol in (matches or symbols)[:MOST_LISTED]]
    which = f" like {wanted!r}" if wanted else ""
    advice = " Pass enough of one of these as name=:" if listed else ""
    raise UsageError(f"{path.name} has {len(matches) or 'no'} kernels{which}.{advice}{''.join(listed)}")


def _symbol_in(binary: Path, target: str, name: str | None, shown: Path) -> str:
    """Return the symbol of the kernel that `name` means in a binary. Errors call the file `shown`."""
    usage = nvidia.cuobjdump(binary, "-res-usage", "-arch", target)
    symbols = list(dict.fromkeys(re.findall(r"^ Function (\S+):", usage, re.MULTILINE)))
    if not symbols:
        others = re.findall(r"elf code:\n=+\narch = (\w+)", nvidia.cuobjdump(binary, "-res-usage"))
        has = ", ".join(dict.fromkeys(others)) or "none"
        raise UsageError(f"{shown.name} has no kernel's machine code for {target}. Its targets: {has}.")
    return _choose(symbols, name, shown)


def _compile_to_cubin(source: Path, target: str, options: Sequence[str], cubin: Path) -> None:
    """Write `cubin` with nvcc, or with NVRTC where there is no nvcc.

    nvcc takes host code and any header, as a whole program has. NVRTC takes only device code.
    """
    nvcc = nvidia.find_nvcc()
    if not nvcc:
        text = source.read_text(encoding="utf-8-sig", errors="replace")
        cubin.write_bytes(nvidia.compile_source(text, target, [f"-I{source.parent}", *options]))
        return
    command: list[str | Path] = [nvcc, "-cubin", "-x", "cu", f"-arch={target}", *options, source, "-o", cubin]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise UsageError(f"{source.name} does not compile for {target}:\n{done.stderr}")


def read(path: Path, target: str, options: Sequence[str], name: str | None) -> Disassembly:
    """Summarize the kernel that `name` means, or the file's only one. A source file is compiled first."""
    if not os.path.isfile(path):  # Path.is_file raises for source text in place of a name
        raise UsageError(f"There is no file {str(path)[:100]!r}.")
    path = path.absolute()  # so that no tool takes it for an option
    if path.suffix not in SOURCES:
        if re.match(CLOSED_FILES, path.resolve().name):
            raise UsageError(f"{path.name} {CLOSED}.")
        if options or target.startswith("gfx"):
            raise UsageError(f"{path.name} is compiled already: it takes an sm_ target, and no options.")
        symbol = _symbol_in(path, target, name, path)
        if re.search(CLOSED_KERNELS, symbol):
            raise UsageError(f"{symbol} {CLOSED}.")
        return nvidia.read_file(path, symbol, target)
    if target.startswith("gfx"):
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        listing = amd.compile_source(text, target, [f"-I{path.parent}", *options])
        return amd.read(listing, _choose(re.findall(r"\.amdhsa_kernel (\S+)", listing), name, path))
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "kernel.cubin"
        _compile_to_cubin(path, target, options, cubin)
        return nvidia.read_file(cubin, _symbol_in(cubin, target, name, path), target)
