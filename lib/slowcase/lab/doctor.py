"""What `slowcase doctor` prints: what this machine can do, and how to mend each gap."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from collections.abc import Callable

import torch

from slowcase.assembly import amd, nvidia
from slowcase.errors import UsageError, first_line
from slowcase.gpu import injection, machine
from slowcase.lab import abilities
from slowcase.lab.abilities import EMPTY_KERNEL, Lacking
from slowcase.racing import ncu

WIDTH = 120
OLDEST_NVCC = (12, 9)


def _counters() -> str:
    """Check that ncu can read the GPU's counters."""
    abilities.nvidia_gpu()
    if not shutil.which("ncu"):
        raise Lacking("ncu is not on PATH", "conda install -c conda-forge nsight-compute")
    try:
        ncu.try_out()
    except UsageError as error:
        cure = "as root, load the driver with NVreg_RestrictProfilingToAdminUsers=0"
        raise Lacking(str(error).partition(". ")[0], cure if ncu.NOT_ALLOWED in str(error) else "") from None
    return "ncu reads them"


def _injection() -> str:
    """Check that the library which traces another program can be built."""
    abilities.nvidia_gpu()
    try:
        injection.library()
    except UsageError as error:
        raise Lacking(
            str(error), "apt install gcc" if "compiler" in str(error) else abilities.REINSTALL
        ) from None
    return "the CUPTI library is built"


def _launcher() -> str:
    """Check that the kernels' native launcher loads, which may mean building it.

    That is done in a process of its own, since the workbench does not import the kernels.
    """
    abilities.nvidia_gpu()
    script = "from slowcase_kernels.common import native; native.launcher()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2].rpartition("cannot be used: ")[2].rstrip(".")
        raise Lacking(cause, "apt install g++ python3-dev")
    return "it is built"


def _nvcc() -> str:
    cure = "conda install -c conda-forge cuda-nvcc, or set CUDA_HOME"
    path = nvidia.find_nvcc()
    if not path:
        raise Lacking("it is not on PATH or in CUDA_HOME", cure)
    done = subprocess.run([path, "-E", "-x", "cu", os.devnull], capture_output=True, text=True)
    if done.returncode:
        raise Lacking(
            f"it cannot compile: {abilities.complaint(done.stderr)}",
            "set NVCC_CCBIN to a g++ that it supports",
        )
    banner = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
    major, minor = map(int, re.findall(r"release (\d+)\.(\d+)", banner)[0])
    if (major, minor) < OLDEST_NVCC:
        raise Lacking(f"version {major}.{minor} is older than {OLDEST_NVCC[0]}.{OLDEST_NVCC[1]}", cure)
    return f"nvcc {major}.{minor}"


def _disassembly() -> str:
    """Check that a kernel can be compiled for NVIDIA, and that its machine code can be read back."""
    arch = machine.this_machine().arch or ""
    target = arch if arch.startswith("sm") else "sm_90"
    cure = "" if torch.version.hip else abilities.install_extra()
    try:
        binary = nvidia.compile_source(EMPTY_KERNEL, target, [])
        cure = "put the cuobjdump of a new CUDA toolkit on PATH"
        nvidia.read(binary, "empty")
    except UsageError as error:
        raise Lacking(str(error).partition("\n")[0].rstrip(".:"), cure) from None
    return f"cuobjdump reads {target}"


def _clang() -> str:
    try:
        return f"clang {amd.clang()[1]}"
    except UsageError:
        raise Lacking(f"there is no clang {amd.OLDEST_CLANG} or newer", "apt install clang-19") from None


def _slurm() -> str:
    path = shutil.which("sbatch")
    if not path:
        raise Lacking("sbatch is not on PATH", "run on a cluster's login node")
    return path


# Each ability's check, and what happens without that ability.
ON_THE_GPU = {
    "Ampere or newer": (abilities.ampere, "the casebook replays, but for the plasma"),
    "bus peak": (abilities.bus, "thrust_transform replays"),
    "tracing": (abilities.tracing, "races are timed by events, and there is no live profile"),
    "injection": (_injection, "versus times only the wall clock, and accesses are not measured"),
    "counters": (_counters, "explain() takes no counters=True"),
    "CuPy": (abilities.cupy, "our kernels cannot run, and their notebooks replay"),
    "native launcher": (_launcher, "our kernels cost the host more, and patch() changes nothing"),
}
TOOLS = {
    "Triton": (abilities.triton, "torch.compile is skipped on a GPU, and the notebooks on matmuls replay"),
    "C compiler": (abilities.c_compiler, "two of the plasma's rungs are skipped"),
    "nvcc": (_nvcc, "Thrust and CUB are skipped"),
    "SASS": (_disassembly, "NVIDIA's machine code is not shown"),
    "AMD compiler": (_clang, "AMD's machine code is not shown"),
    "Slurm": (_slurm, "there is no --slurm"),
}


def _report(name: str, check: Callable[[], str], loss: str) -> bool:
    """Run one check, print its outcome, and say whether it passed."""
    works = False
    try:
        lines = [check()]
        works = True
    except Lacking as lack:
        lines = [f"{lack}; {loss}"]
        if lack.cure:
            lines.append(f"to mend: {lack.cure}")
    except Exception as error:  # a broken tool must not hide the others
        lines = [f"the check failed with {first_line(error)}"]
    head = f"{'yes' if works else 'no':<5}{name:<17}"
    for line in lines:
        print(textwrap.fill(line, WIDTH, initial_indent=head, subsequent_indent=" " * len(head)), flush=True)
        head = " " * len(head)
    return works


def doctor() -> int:
    """Print the versions and the outcome of each check. The exit status that it returns is always 0."""
    versions = machine.this_cpu().versions | {"torch": torch.__version__}
    print(", ".join(f"{name} {version}" for name, version in versions.items()), end="\n\n")
    has_gpu = _report("GPU", abilities.gpu, "notebooks replay, and only the CPU can be raced")
    checks = (ON_THE_GPU | TOOLS) if has_gpu else TOOLS
    for name, (check, loss) in checks.items():
        _report(name, check, loss)
    return 0
