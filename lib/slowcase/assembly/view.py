"""Provide `disassemble`, which takes any kind of kernel and a target, and returns a summary of its code."""

import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from slowcase.assembly import amd, from_files, nvidia
from slowcase.assembly.summary import Disassembly
from slowcase.errors import UsageError


def disassemble(
    kernel: Any, target: str, options: Sequence[str] = (), *, name: str | None = None
) -> Disassembly:
    """Summarize a kernel's machine code. This needs no GPU; docs/disassembly.md lists the fields.

    Args:
        kernel: A `cupy.RawKernel`, a kernel that Triton compiled for `target`, one of the casebook's, or
            the path of a .cu file, a cubin, a shared library or an executable.
        target: The architecture, such as "sm_90" or "gfx942".
        options: More flags for the compiler, such as ["-munsafe-fp-atomics"].
        name: The kernel's name, or enough of it, if a file has several.
    """
    if not re.fullmatch(r"sm_\d+[af]?|gfx[0-9a-f]+", target):
        raise UsageError(f"{target!r} is not a target such as 'sm_90' or 'gfx942'.")
    options = [options] if isinstance(options, str) else list(options)
    if isinstance(kernel, str | os.PathLike):
        return from_files.read(Path(kernel), target, options, name)
    if hasattr(kernel, "asm"):
        return _from_triton(kernel, target, options)
    source = getattr(kernel, "source", None) or getattr(kernel, "code", None)
    if not isinstance(source, str):
        raise UsageError(
            f"disassemble takes a file, or a CuPy or compiled Triton kernel, not a {type(kernel).__name__}."
        )
    options = [*getattr(kernel, "options", ()), *options]
    if target.startswith("gfx"):
        return amd.read(amd.compile_source(source, target, options), kernel.name)
    if hasattr(kernel, "binary") and not options:  # the very code that runs
        return nvidia.read(kernel.binary(target), kernel.name)
    return nvidia.read(nvidia.compile_source(source, target, options), kernel.name)


def disassemble_all(builds: Mapping[str, Sequence[Any]]) -> dict[str, Disassembly]:
    """Disassemble several kernels in parallel. `builds` has each name's arguments for `disassemble`."""
    with ThreadPoolExecutor() as pool:
        return dict(zip(builds, pool.map(lambda build: disassemble(*build), builds.values()), strict=True))


def _from_triton(kernel: Any, target: str, options: Sequence[str]) -> Disassembly:
    """Summarize the code that Triton has compiled already, which must be for `target`."""
    arch = kernel.metadata.target.arch
    built_for = arch if isinstance(arch, str) else f"sm_{arch}"
    if options or target not in (built_for, built_for + "a"):
        raise UsageError(f"Triton has compiled this kernel for {built_for}, with options of its own.")
    if isinstance(arch, str):
        summary = amd.read(kernel.asm["amdgcn"], kernel.name)
    else:  # not asm["sass"], which Triton 3.6 cuts off at 4096 instructions
        summary = nvidia.read(kernel.asm["cubin"], kernel.name)
    summary["shared_bytes"] = kernel.metadata.shared
    return summary
