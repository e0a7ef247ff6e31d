"""Today's libraries as contenders: torch, and the real Thrust and CUB, built with nvcc."""

import ctypes
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import torch

from slowcase_kernels.common.compiler import built, read_source, shared_library
from slowcase_kernels.common.runtime import device_arch
from slowcase_kernels.common.torch_internals import current_stream
from slowcase_kernels.elementwise.case import streams

THRUST, THRUST_COPYABLE, CUB = range(3)
SCRATCH_BYTES = 1 << 20
OLDEST_NVCC = (12, 9)


class _Call(ctypes.Structure):
    """The struct Call of peers.cu."""

    _fields_ = (
        ("op", ctypes.c_char_p),
        ("library", ctypes.c_int),
        ("arrays", ctypes.c_void_p * 3),
        ("out", ctypes.c_void_p),
        ("count", ctypes.c_int64),
        ("scalar", ctypes.c_int),
        ("stream", ctypes.c_void_p),
        ("scratch", ctypes.c_void_p),
        ("scratch_bytes", ctypes.c_size_t),
    )


@cache
def _nvcc() -> tuple[str, str]:
    """Return the compiler's path and version. NotImplementedError makes a race skip the peers."""
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    path = shutil.which("nvcc") or shutil.which("nvcc", path=toolkit)
    if not path:
        raise NotImplementedError("nvcc was not found, on PATH or in CUDA_HOME, and Thrust and CUB need it")
    banner = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
    match = re.search(r"V(\d+\.\d+\.\d+)", banner)
    if not match:
        raise NotImplementedError("nvcc does not run, or does not tell its version")
    version = match[1]
    if tuple(map(int, version.split("."))) < OLDEST_NVCC:
        raise NotImplementedError(f"nvcc {version} has no cub::DeviceTransform, which came with 12.9")
    return path, version


def build(type_name: str, arch: str) -> Path:
    """Build peers.cu for one element type, and return the library's path."""
    nvcc, version = _nvcc()
    floating = streams.TYPES[type_name].is_floating_point
    c_type = {"int128": "__int128"}.get(type_name, type_name if floating else f"{type_name}_t")
    flags = ["-O3", "-std=c++17", f"-arch={arch}", "-Xcompiler=-fPIC"]
    flags += [f"-DELEMENT={c_type}", f"-DFLOATING={int(floating)}"]
    version += os.environ.get("NVCC_PREPEND_FLAGS", "")  # nvcc reads it, and it can name other headers
    return shared_library([nvcc, *flags], read_source("elementwise/case/peers.cu"), ".cu", version)


def programs() -> list[str]:
    """Build two plain executables, and return them as commands: the reported kernel, and wide loads."""
    nvcc, version = _nvcc()
    source = read_source("elementwise/case/program.cu")
    command = [nvcc, "-O3", "-lineinfo", f"-arch={device_arch(torch.cuda.current_device())}"]
    forms = {"-two-items": command, "-wide": [*command, "-DWIDE"]}
    return [shlex.quote(str(built(flags, source, ".cu", version, name))) for name, flags in forms.items()]


_failures: list[str] = []  # after one, all types are skipped: no mean may be of some of its rows


@cache
def _loaded(type_name: str, device: int) -> ctypes.CDLL:
    library = ctypes.CDLL(str(build(type_name, device_arch(device))))
    library.run.restype = ctypes.c_char_p
    return library


def _library(type_name: str, device: int) -> ctypes.CDLL:
    """Return the library for a type, or raise the first failure that any type has had."""
    if not _failures:
        try:
            return _loaded(type_name, device)
        except (NotImplementedError, OSError) as error:
            _failures.append(str(error))
    raise NotImplementedError(_failures[0])


def prepare(type_names: Iterable[str]) -> dict[str, str]:
    """Build for these types side by side, and return the versions; none if nvcc is missing or fails."""
    try:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            library, *_ = pool.map(partial(_library, device=torch.cuda.current_device()), type_names)
    except NotImplementedError:
        return {}
    numbers = {"Thrust": library.thrust_version(), "CUB": library.cub_version()}
    versions = {"nvcc": _nvcc()[1]}
    for name, number in numbers.items():
        versions[name] = f"{number // 100000}.{number // 100 % 1000}.{number % 100}"
    return versions


def _run(library: int, op: str, *arrays: torch.Tensor) -> torch.Tensor:
    """Run one benchmark through THRUST, THRUST_COPYABLE or CUB."""
    first = arrays[0]
    out = streams.output_for(op, arrays)
    scratch = 0
    if op == "dot":
        if library == THRUST_COPYABLE:
            raise NotImplementedError("proclaim_copyable_arguments does not apply to a reduction")
        if library != CUB:  # Thrust returns the sum to the host
            out = torch.empty((), dtype=first.dtype)
        lent = first.new_empty(SCRATCH_BYTES, dtype=torch.uint8)
        scratch = lent.data_ptr()
    pointers = tuple(array.data_ptr() for array in arrays)
    stream = current_stream(first.get_device())
    call = _Call(
        op.encode(),
        library,
        pointers,
        out.data_ptr(),
        len(first),
        streams.SCALAR,
        stream,
        scratch,
        SCRATCH_BYTES,
    )
    if error := _library(streams.type_of(first), first.get_device()).run(ctypes.byref(call)):
        raise RuntimeError(error.decode())
    return out


thrust = partial(_run, THRUST)
thrust_copyable = partial(_run, THRUST_COPYABLE)
cub = partial(_run, CUB)


def eager_torch(op: str, *arrays: torch.Tensor) -> torch.Tensor:
    """Run one of BabelStream's operations as a single torch call."""
    if op == "copy":
        return arrays[0].clone()
    if op == "mul":
        return arrays[0] * streams.SCALAR
    if op == "dot":
        return torch.dot(*arrays)
    return torch.add(*arrays, alpha=streams.SCALAR if op == "triad" else 1)
