"""The C++ launcher: build it on first use, connect it to the driver, and hand it plans.

`module.cpp` is the Python module, and includes the rest. `plan.h` runs a plan, `calls.h` recognizes kinds of
call and keeps their plans, `operation.h` adds the backward passes, and `overrides.h` is what `patch()` puts
in place of torch's kernels.
"""

import ctypes
import importlib.util
import os
import shutil
import sys
import sysconfig
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch

from slowcase_kernels.common import compiler, operators
from slowcase_kernels.common.plans import SCALAR_FORMATS, Addresses, Part, Plan, Scalar, TensorMap
from slowcase_kernels.common.runtime import ROCM

BACKEND = "cuda"
TORCH = Path(torch.__file__).parent
LIBRARY_FOLDERS = (TORCH / "lib", Path(sys.prefix) / "lib")  # a wheel's, and conda's
DRIVER_CALLS = (
    "cuLaunchKernelEx",
    "cuTensorMapEncodeTiled",
    "cuCtxGetCurrent",
    "cuCtxSetCurrent",
    "cuDriverGetVersion",
)
_starting = threading.Lock()
_build: Future[Any] | None = None
_launcher: Any = None


def takes(tensor: torch.Tensor) -> bool:
    """Say whether the tensor is on a device that plans run on, which is an NVIDIA GPU."""
    return tensor.is_cuda and not ROCM


def is_wanted() -> bool:
    """Say whether this machine has a GPU that the launcher could serve."""
    return torch.cuda.is_available() and not ROCM


def _built() -> Path:
    """Build the launcher for this torch and this Python, and return its path."""
    cxx = shutil.which(os.environ.get("CXX", "c++"))
    if not cxx:
        raise NotImplementedError("there is no C++ compiler")
    from torch.utils import cpp_extension  # only now, since it imports setuptools

    # Asked of torch, since conda keeps its headers elsewhere than a wheel does.
    includes = [*cpp_extension.include_paths(), sysconfig.get_path("include")]
    command = [cxx, "-std=c++20", "-O2", "-w", "-fPIC", "-fvisibility=hidden"]
    command += [f"-I{folder}" for folder in includes]
    command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}", f"-DBACKEND={BACKEND}"]
    command.append(operators.compiler_flag())
    libraries = ("c10", "torch_cpu", "torch_python", f"torch_{BACKEND}")
    command += [
        *(f"-L{folder}" for folder in LIBRARY_FOLDERS),
        "-Wl,--no-as-needed",
        *(f"-l{name}" for name in libraries),
    ]
    version = f"{torch.__version__} {torch.version.git_version} {sys.version}"
    return compiler.shared_library(command, compiler.read_source("common/native/module.cpp"), ".cpp", version)


def _driver() -> list[Any]:
    """Return the functions of plan.h's Driver, in its order."""
    cuda = ctypes.CDLL("libcuda.so.1")
    torch_cuda = ctypes.CDLL("libtorch_cuda.so")  # torch has loaded it
    return [*(getattr(cuda, name) for name in DRIVER_CALLS), torch_cuda.aoti_torch_get_current_cuda_stream]


def _load(build: Future[Any]) -> None:
    """Build, import and connect the launcher, and settle `build` with it or with the reason for failure."""
    global _launcher
    try:
        spec = importlib.util.spec_from_file_location("slowcase_launcher", _built())
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        module.connect([ctypes.cast(function, ctypes.c_void_p).value for function in _driver()])
    except Exception as error:  # whatever it is, Python can launch
        build.set_exception(NotImplementedError(f"The native launcher cannot be used: {error}."))
    else:
        _launcher = module
        build.set_result(module)


def start_building() -> Future[Any]:
    """Start the build in the background, unless it has begun, and return its future.

    A process that ends first waits for it, so that the next one finds it.
    """
    global _build
    with _starting:
        if _build is None:
            _build = Future()
            threading.Thread(target=_load, args=[_build], name="slowcase launcher").start()
    return _build


def if_built() -> Any:
    """Return the launcher if it is ready, and otherwise None."""
    return _launcher


def launcher() -> Any:
    """Wait for the build and return the launcher, or raise a NotImplementedError that says why not."""
    return start_building().result()


def wait() -> None:
    """Wait for the build to end. Call it before a measurement, so that the launcher does not change in it."""
    if is_wanted():
        start_building().exception()


def _described(part: Part) -> tuple[str, bytes, list[int]]:
    """Return the fields of plan.h's Part: its kind, its bytes and its numbers."""
    match part:
        case Addresses(slots, shift):
            return "a", b"", [shift, *slots]
        case TensorMap(slot, matrix, box_rows, shift):
            return "m", b"", [slot, *matrix, box_rows, shift]
        case Scalar(slot, c_type, inverted):
            return SCALAR_FORMATS[c_type][0], b"", [slot, inverted]
    return "b", part, []


def described(plan: Plan) -> tuple[Any, ...]:
    """Load the plan's kernels, and return the plan as tuples, in the order of plan.h's fields."""
    launches = []
    for kernel, blocks, parts, shared_bytes in plan.launches:
        function, context = kernel.loaded(plan.device.index)
        grid = (blocks, kernel.threads, shared_bytes or kernel.shared_bytes)
        launches.append((function, context, *grid, kernel.starts_early, list(map(_described, parts))))
    return plan.device, *plan.result, launches, plan.scratch, plan.in_place
