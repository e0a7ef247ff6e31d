"""What this machine can do. Each check returns a few words on what is there, or raises Lacking."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any

import torch

from slowcase.assembly import nvidia
from slowcase.casebook import catalog
from slowcase.errors import TraceLost, UsageError, first_line, unknown
from slowcase.gpu import cards, machine, torch_internals, tracer

EMPTY_KERNEL = 'extern "C" __global__ void empty() {}'
OLDEST_DRIVER = 12010  # the first to take a launch's arguments past 4 KiB, as cat's are
AMPERE = (8, 0)  # as a compute capability
BLACKWELL = (10, 0)
MAX_COMPLAINT_LENGTH = 200
REINSTALL = "deactivate your own environment, remove .venv, and run ./slowcase again"


class Lacking(UsageError):
    """Something that this machine cannot do. `cure` says how to mend that, where a way is known."""

    def __init__(self, reason: str, cure: str = "") -> None:
        super().__init__(reason)
        self.cure = cure


def install_extra() -> str:
    """Return the advice for installing the GPU packages into this environment.

    It names the extra that suits this torch: two builds of CuPy would clash.
    """
    extra = "rocm" if torch.version.hip else f"cuda{(torch.version.cuda or '13')[:2]}"
    python = ".venv/bin/python" if sys.prefix.endswith(".venv") else "python"  # no path goes on a page
    if catalog.INSTALLED:
        return f"run {python} -m pip install 'slowcase[{extra}]'"
    return f"in the clone, run {python} -m pip install -e '.[{extra}]'"


def gpu() -> str:
    """Check that torch can run on a GPU, and return that GPU's name."""
    if not torch.cuda.is_available():
        present = cards.visible()
        if not present:
            raise Lacking("torch sees no GPU")
        for_amd = "install a torch for ROCm 7 (pytorch.org), and run ./slowcase from its environment"
        raise Lacking(
            f"torch {torch.__version__} cannot use the {present[0].kind}",
            for_amd if present[0].identity == "amd" else f"update the driver, or {REINSTALL}",
        )
    try:
        torch.ones(1, device="cuda").cpu()
    except RuntimeError as error:
        raise Lacking(
            f"torch {torch.__version__} cannot run on it ({first_line(error)})",
            f"if it is free and has no code for this GPU, {REINSTALL}",
        ) from None
    card = machine.this_machine()
    return f"{card.name} ({card.arch})"


def nvidia_gpu() -> str:
    """Check that the GPU is NVIDIA's, and return its name."""
    name = gpu()
    if torch.version.hip:
        raise Lacking(f"this one is {name}")
    return name


def ampere() -> str:
    """Check that the GPU is AMD's, or NVIDIA's from Ampere on, and return its name."""
    name = gpu()
    if not torch.version.hip and torch.cuda.get_device_capability() < AMPERE:
        raise Lacking(f"this one is {name}")
    return name


def bus() -> str:
    """Check that the peak of the GPU's memory bus is known, and return it."""
    gpu()
    peak = machine.this_machine().peak_gbs
    if not peak:
        raise Lacking("this GPU gives no memory clock that we can trust")
    return f"{peak:,.0f} GB/s"


def tracing() -> str:
    """Check that torch's profiler sees the GPU's kernels."""
    gpu()
    cure = "leave any other profiler, such as nsys (a virtual or confidential GPU cannot be traced)"
    try:
        if tracer.record(lambda: torch_internals.spin(0)).activities:
            return "torch's profiler sees kernels"
    except TraceLost as error:
        raise Lacking(str(error), cure) from None
    raise Lacking("torch's profiler sees no kernels", cure)


def cupy() -> str:
    """Check that CuPy can be imported and that a kernel compiles, and return CuPy's version."""
    gpu()
    cure = install_extra()
    if torch.version.hip:
        cure = f"install ROCm 7 with hipcc on PATH, set ROCM_HOME, and {cure}"
    try:
        package = import_module("cupy")
        if torch.version.hip:
            package.RawKernel(EMPTY_KERNEL, "empty").compile()
        else:
            nvidia.compile_source(EMPTY_KERNEL, str(machine.this_machine().arch), [])
    except Exception as error:  # CuPy's own kinds cannot be named without it
        raise Lacking(f"it fails with {first_line(error)}", cure) from None
    if not torch.version.hip and package.cuda.runtime.driverGetVersion() < OLDEST_DRIVER:
        raise Lacking("the driver is older than CUDA 12.1", "update the driver to 530 or newer")
    return f"CuPy {package.__version__}"


def c_compiler(name: str = "cc", source: str = "int main;") -> str:
    """Check that the C compiler of this name accepts the source, and return its path."""
    path = shutil.which(name)
    if not path:
        raise Lacking("there is no C compiler", "apt install gcc")
    headers = sysconfig.get_path("include", "posix_prefix")
    command = [path, "-fsyntax-only", f"-I{headers}", "-xc", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    if done.returncode:
        cure = "apt install python3-dev" if "Python.h" in done.stderr else "apt install --reinstall gcc"
        raise Lacking(f"{name} fails: {complaint(done.stderr)}", cure)
    return path


def complaint(text: str) -> str:
    """Return the line of a compiler's output that best says what went wrong."""
    lines = text.strip().splitlines() or ["it says nothing"]
    return next((line for line in lines if re.search("error|fatal", line)), lines[0])[:MAX_COMPLAINT_LENGTH]


def _launch_with(package: Any) -> None:
    """Check that Triton, which is `package`, can launch an empty kernel."""

    def empty(x):  # type: ignore[no-untyped-def]  # Triton reads annotations
        pass

    try:
        package.jit(empty)[(1,)](torch.empty(1, device="cuda"))
    except Exception as error:  # from its compilers, or from the driver
        is_blackwell = not torch.version.hip and torch.cuda.get_device_capability() >= BLACKWELL
        cure = "update the driver to 580 or newer" if is_blackwell else ""
        raise Lacking(f"it cannot launch a kernel ({first_line(error)})", cure) from None


def triton() -> str:
    """Check that Triton works, and return its version. torch.compile needs it too.

    Triton builds its launcher from C on first use, so it needs a compiler and Python's headers.
    """
    try:
        package = import_module("triton")
    except ImportError as error:
        raise Lacking(f"it fails with {first_line(error)}", install_extra()) from None
    c_compiler(os.environ.get("CC") or ("gcc" if shutil.which("gcc") else "clang"), "#include <Python.h>")
    if torch.cuda.is_available():
        _launch_with(package)
    return f"Triton {package.__version__}"


# What a notebook may name in `needs`, and how a message words it.
NEEDS: dict[str, tuple[Callable[[], str], str]] = {
    "gpu": (gpu, "a GPU"),
    "nvidia": (nvidia_gpu, "an NVIDIA GPU"),
    "ampere": (ampere, "a GPU from Ampere on"),
    "bus": (bus, "the peak of the GPU's memory bus"),
    "tracing": (tracing, "a GPU that can be traced"),
    "cupy": (cupy, "CuPy"),
    "triton": (triton, "Triton"),
}


def first_unmet(needs: Iterable[str]) -> str | None:
    """Describe the first need that is not met, as in "a GPU to run live; torch sees no GPU", if any is."""
    names = list(needs)
    for name in names:
        if name not in NEEDS:
            raise unknown("need", name, NEEDS)
    for check, what in (NEEDS[name] for name in names):
        try:
            check()
        except Lacking as lack:
            return f"{what} to run live; {lack}" + (f". To mend that: {lack.cure}" if lack.cure else "")
    return None
