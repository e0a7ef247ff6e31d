"""Compile kernels through CuPy's NVRTC and host code through a command, and keep the results on disk."""

import hashlib
import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).parents[1]
# No contraction into fused multiply-adds: torch rounds after every operation.
OPTIONS = ("-std=c++17", "--fmad=false")
_first_use = threading.Lock()


@cache
def cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise ImportError(
            "slowcase_kernels needs CuPy on a GPU: install cupy-cuda13x or cupy-cuda12x."
        ) from error
    return cupy


def _cached_file(key: str, suffix: str, build: Callable[[Path], object]) -> Path:
    """The file that `build` writes for this key. Built once, and never seen half-written."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "slowcase"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):  # a read-only home, as in some containers
        folder = Path(_scratch().name)
    path = folder / (hashlib.sha256(key.encode()).hexdigest()[:32] + suffix)
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            build(draft := Path(scratch) / path.name)
            draft.replace(path)
    return path


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="slowcase-")


@cache
def read_source(file: str) -> str:
    """A source file with our own headers written in, so that one text decides the binary."""
    text = (PACKAGE / file).read_text()
    return re.sub(r'^#include "(.+)"$', lambda match: read_source(match[1]), text, flags=re.MULTILINE)


def defines(**values: object) -> str:
    return "".join(f"#define {name} {int(v) if isinstance(v, bool) else v}\n" for name, v in values.items())


@cache
def _nvrtc() -> tuple[Any, tuple[int, int]]:
    nvrtc = cupy().cuda.nvrtc
    return nvrtc, nvrtc.getVersion()


def cubin(source: str, file: str, arch: str) -> bytes:
    with _first_use:  # CuPy finds and loads NVRTC on demand, which two threads must not do at once
        nvrtc, version = _nvrtc()
    options = [f"-arch={arch}", *OPTIONS]

    def build(path: Path) -> None:
        program = nvrtc.createProgram(source, file, [], [])
        try:
            nvrtc.compileProgram(program, options)
            # CuPy drops the last byte, taking it for a terminator.
            path.write_bytes(nvrtc.getCUBIN(program) + b"\0")
        except nvrtc.NVRTCError as error:
            raise RuntimeError(f"{file} did not compile:\n{nvrtc.getProgramLog(program)}") from error
        finally:
            nvrtc.destroyProgram(program)

    return _cached_file(f"{version}{options}{source}", ".cubin", build).read_bytes()


def shared_library(command: Sequence[str], source: str, suffix: str, version: str = "") -> Path:
    """`source`, built by `command` from a file with this suffix."""

    def build(path: Path) -> None:
        (file := path.with_suffix(suffix)).write_text(source)
        done = subprocess.run([*command, "-shared", file, "-o", path], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{Path(command[0]).name} failed:\n{done.stderr}")

    return _cached_file(f"{version}{command}{source}", ".so", build)
