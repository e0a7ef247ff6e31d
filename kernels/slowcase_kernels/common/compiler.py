"""Compile kernels with NVRTC and host code through a command, and keep the results on disk."""

import os
import re
import shutil
import subprocess
import sysconfig
import threading
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from slowcase_kernels.common.disk_cache import cached_file

PACKAGE = Path(__file__).parents[1]
# No contraction into fused multiply-adds: torch rounds after every operation.
OPTIONS = ("-std=c++17", "--fmad=false")
MOST_CAUSE_CHARACTERS = 300
_first_use = threading.Lock()


@cache
def cupy() -> Any:
    """Import CuPy and return it, or raise an error that says which build to install."""
    try:
        import cupy
    except ImportError as error:
        build = f"cupy-cuda{(torch.version.cuda or '13')[:2]}x"
        cure = "cupy-rocm-7-0, and ROCm 7 itself with hipcc on PATH" if torch.version.hip else build
        raise ImportError(f"slowcase_kernels needs CuPy on a GPU: install {cure}.") from error
    return cupy


def _is_too_new_for_the_driver() -> bool:
    """Say whether Triton's code for Blackwell needs a newer driver than this one.

    Triton assembles for Blackwell with a ptxas of its own, whatever CUDA torch was built for.
    """
    if not (str(torch.version.cuda).startswith("12") and torch.cuda.get_device_capability() >= (10, 0)):
        return False
    from cuda.bindings import driver
    from triton import knobs

    assembler = int(knobs.nvidia.ptxas_blackwell.version.partition(".")[0])
    return bool(assembler > driver.cuDriverGetVersion()[1] // 1000)


@cache
def triton_lacks() -> str | None:
    """Return what keeps Triton from running here, or None. It builds its launcher from C on first use."""
    if not find_spec("triton"):
        return "Triton is not installed"
    cc = os.environ.get("CC") or shutil.which("gcc") or "clang"
    if not shutil.which(cc):
        return "Triton needs a C compiler, such as gcc"
    command = [cc, "-fsyntax-only", f"-I{sysconfig.get_path('include', 'posix_prefix')}", "-xc", "-"]
    if subprocess.run(command, input=b"#include <Python.h>", capture_output=True).returncode:
        return "Triton needs a C compiler that works, and Python.h, which Debian has in python3-dev"
    if torch.cuda.is_available() and _is_too_new_for_the_driver():
        return "on Blackwell, this Triton needs driver 580 or newer"
    return None


@cache
def read_source(file: str) -> str:
    """Return a source file with our own headers written in, so that one text decides the binary."""
    text = (PACKAGE / file).read_text()
    return re.sub(r'^#include "(.+)"$', lambda match: read_source(match[1]), text, flags=re.MULTILINE)


def defines(**values: object) -> str:
    """Return a `#define` line for each value. A bool becomes 0 or 1."""
    lines = []
    for name, value in values.items():
        text = int(value) if isinstance(value, bool) else value
        lines.append(f"#define {name} {text}\n")
    return "".join(lines)


def cubin(source: str, file: str, arch: str) -> bytes:
    """Compile CUDA source for `arch`, and return the binary. `file` names the source in errors."""
    with _first_use:  # NVRTC is found and loaded on demand, which two threads must not do at once
        from cuda.bindings import nvrtc

        version = nvrtc.nvrtcVersion()[1:]
    options = [f"-arch={arch}", *OPTIONS]

    def build(path: Path) -> None:
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), file.encode(), 0, [], [])
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [flag.encode() for flag in options])
            if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
                log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
                nvrtc.nvrtcGetProgramLog(program, log)
                raise RuntimeError(f"{file} did not compile:\n{log[:-1].decode()}")
            binary = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
            nvrtc.nvrtcGetCUBIN(program, binary)
            path.write_bytes(binary)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    return cached_file(f"{version}{options}{source}", ".cubin", build).read_bytes()


def shared_library(command: Sequence[str], source: str, suffix: str, version: str = "") -> Path:
    """Build `source` as a shared library, and return its path. See `built` for the arguments."""
    return built([*command, "-shared"], source, suffix, version, ".so")


def built(command: Sequence[str], source: str, suffix: str, version: str, ending: str) -> Path:
    """Build `source` with `command`, and return the path of the result.

    The source file's name ends in `suffix`, and the result's in `ending`. `version` names whatever else the
    result depends on. A failure raises NotImplementedError, so that a race skips the caller.
    """

    def build(path: Path) -> None:
        file = path.with_suffix(suffix)
        file.write_text(source)
        done = subprocess.run([*command, file, "-o", path], capture_output=True, text=True)
        if done.returncode:
            lines = done.stderr.replace(str(file), f"source{suffix}").splitlines() or ["it says nothing"]
            cause = next((line for line in lines if re.search("error|fatal|cannot find", line)), lines[0])
            raise NotImplementedError(f"{Path(command[0]).name} failed: {cause[:MOST_CAUSE_CHARACTERS]}")

    return cached_file(f"{version}{command}{source}", ending, build)
