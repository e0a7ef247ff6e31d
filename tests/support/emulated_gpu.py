"""Treat CPU tensors as a Hopper's, so that the public functions run whole: plans, launchers and kernels.

The driver is a stand-in. Hopper's matmuls cannot be emulated: torch multiplies what their arguments name.
"""

import ctypes
import struct
from concurrent.futures import Future
from ctypes import CFUNCTYPE, POINTER, c_int, c_uint, c_uint64, c_void_p
from functools import cache
from types import SimpleNamespace

import emulator
import torch
from cuda.bindings import driver

from slowcase_kernels import patching
from slowcase_kernels.common import calls, dispatch, native, runtime, tensor_maps
from slowcase_kernels.concat import function as joining
from slowcase_kernels.elementwise import function as transforming
from slowcase_kernels.gemm import plans as matmuls
from slowcase_kernels.gemm import split_fp32

CONTEXT = 0xC0
STREAM = 0x57
gpu = SimpleNamespace(launched=[], problems=[], context=0, status=0, maps=set())
_kernels = {}


def _matrix(address, shape, strides, dtype):
    """Return a tensor over the memory at an address."""
    size = (1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))) * dtype.itemsize
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype).as_strided(
        shape, strides
    )


def _encoded(address, matrix, box_rows):
    """Return a stand-in for a tensor map, which `_mapped` reads back."""
    assert address % 16 == matrix[2] % 8 == 0 and 0 < box_rows <= 256
    return struct.pack("4Q96x", address, *matrix)


def _mapped(arguments, offset, dtype):
    """Return the matrix that the tensor map at this offset in a kernel's arguments names."""
    address, inner, outer, pitch = struct.unpack_from("4Q", arguments, offset)
    return _matrix(address, (outer, inner), (pitch, 1), dtype)


def _half_matmul(kernel, arguments):
    """Do the work of half.cu or reduce.cu with torch."""
    defines = dict(line.split(" ", 2)[1:] for line in kernel.prelude.splitlines())
    dtype = torch.float16 if defines["TYPE"] == "f16" else torch.bfloat16
    if kernel.name == "matmul_reduce":
        partials, out, *strides, count, n, splits = struct.unpack_from("4Q3I", arguments)
        sums = _matrix(partials, (splits, count // n, n), (count, n, 1), torch.float32).sum(0)
        _matrix(out, sums.shape, strides, dtype).copy_(sums)
        return
    a, b = (_mapped(arguments, offset, dtype).float() for offset in (0, 128))
    sums = (a if defines["A_ALONG_K"] == "1" else a.T) @ (b.T if defines["B_ALONG_K"] == "1" else b)
    m, n, _, _, _, _, _, steps, split_steps = struct.unpack_from("9I", arguments, 256)
    out, *strides, bias = struct.unpack_from("4Q", arguments, 448)
    assert sums.shape == (m, n)
    if defines["BIASED"] == "1":
        sums += _matrix(bias, (n,), (1,), dtype)
    if defines["PARTIAL"] == "1":
        _matrix(out, (-(-steps // split_steps), m, n), (m * n, n, 1), torch.float32).zero_()[0] = sums
    elif defines["IN_BULK"] == "0":
        _matrix(out, (m, n), strides, dtype).copy_(sums)
    else:
        _mapped(arguments, 320, dtype).copy_(sums)


def _matmul_of_parts(arguments):
    """Do the work of single.cu with torch."""
    out, *strides, in_row, in_column, risks, limit = struct.unpack_from("6Qi", arguments, 320)
    if _matrix(risks, (2,), (1,), torch.int32).sum() > limit:
        return
    whole = []
    for offset, largest in ((0, in_row), (128, in_column)):
        parts = _mapped(arguments, offset, torch.float16).double().unflatten(1, (-1, 2, 32))
        power = (_matrix(largest, (len(parts), 1), (1, 1), torch.int32) >> 23).clamp(14) - 141
        whole.append(parts.sum(2).flatten(1) * 2.0 ** power.double())
    _matrix(out, struct.unpack_from("2I", arguments, 256), strides, torch.float32).copy_(
        whole[0] @ whole[1].T
    )


def _launch(kernel, device, blocks, arguments, shared_bytes=0):
    gpu.launched.append(kernel.name)
    if hasattr(kernel, "interpret"):
        kernel.interpret(blocks, arguments)
    elif kernel.name == "matmul_single":
        _matmul_of_parts(arguments)
    elif kernel.file.startswith("gemm"):
        with torch.no_grad():
            _half_matmul(kernel, arguments)
    else:
        assert emulator.launch(kernel, blocks, arguments, shared_bytes) == 0


def _loaded(kernel, device):
    _kernels[id(kernel)] = kernel
    return id(kernel), CONTEXT


def _driver_call(*types):
    """Return a decorator that makes a function of the driver, with arguments of these C types.

    An exception cannot pass through C++, so it is kept for the end of the test.
    """

    def wrap(function):
        def call(*arguments):
            try:
                function(*arguments)
            except Exception as error:
                gpu.problems.append(error)
            return gpu.status

        return CFUNCTYPE(c_int, *types)(call)

    return wrap


@_driver_call(c_void_p, c_void_p, POINTER(c_void_p), c_void_p)
def _launch_kernel(address, function, arguments, extra):
    kernel = _kernels[function]
    given = driver.CUlaunchConfig(address)  # read by the driver's own layout
    assert (given.gridDimY, given.gridDimZ, given.blockDimY, given.blockDimZ) == (1, 1, 1, 1)
    assert (given.blockDimX, int(given.hStream), extra, gpu.context) == (
        kernel.threads,
        STREAM,
        None,
        CONTEXT,
    )
    assert given.numAttrs == kernel.starts_early
    attribute = driver.CUlaunchAttribute(c_void_p.from_address(address + 40).value)
    assert attribute.id == driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    assert attribute.value.programmaticStreamSerializationAllowed == 1
    size = 32764 if kernel.parameters == 1 else 8
    packed = b"".join(ctypes.string_at(address, size) for address in arguments[: kernel.parameters])
    _launch(kernel, -1, given.gridDimX, packed, given.sharedMemBytes)


@_driver_call(
    c_void_p, c_int, c_uint, c_void_p, *[POINTER(c_uint64)] * 2, *[POINTER(c_uint)] * 2, *[c_int] * 4
)
def _encode(to, kind, rank, address, sizes, pitches, box, steps, *options):
    assert (to % 64, gpu.context) == (0, CONTEXT)
    gpu.maps.add((kind, rank, box[0], *steps[:2], *options))
    ctypes.memmove(to, _encoded(address, (*sizes[:2], pitches[0] // 2), box[1]), 128)


DRIVER = [
    _launch_kernel,
    _encode,
    _driver_call(POINTER(c_void_p))(lambda context: context.__setitem__(0, gpu.context)),
    _driver_call(c_void_p)(lambda context: setattr(gpu, "context", context)),
    _driver_call(POINTER(c_int))(lambda version: version.__setitem__(0, 13000)),
    _driver_call(c_int, POINTER(c_void_p))(lambda device, stream: stream.__setitem__(0, STREAM)),
]


@cache
def _launcher():
    build = Future()
    native._load(build)
    return build


def forget_plans():
    """Clear every cache of plans and of facts about the card."""
    for cached in (
        dispatch.is_ampere_or_newer,
        runtime.sticky_stretch,
        matmuls.hopper_sms,
        transforming._as_named,
    ):
        cached.cache_clear()
    transforming._with_values.cache_clear()
    matmuls._tiling.cache_clear()
    for operation in (joining._joining, matmuls.MATMUL, split_fp32.MATMUL):
        operation.__init__(operation._planner._plan, operation._gradient)


def install(monkeypatch, is_native):
    """Yield the emulated GPU, as a fixture does, under the native launcher or under Python's."""
    card = SimpleNamespace(multi_processor_count=132, L2_cache_size=1 << 12, major=9, minor=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device=None: card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    monkeypatch.setattr(runtime.Kernel, "launch", _launch)
    monkeypatch.setattr(runtime.Kernel, "loaded", _loaded)
    monkeypatch.setattr(tensor_maps, "encode", _encoded)
    monkeypatch.setattr(calls, "CALM_SECONDS", 0)
    monkeypatch.setattr(patching, "LEAST_BYTES", 64)
    stand_ins = {"BACKEND": "cpu", "takes": lambda tensor: tensor.is_cpu, "is_wanted": lambda: True}
    for name, value in (stand_ins | {"_driver": lambda: DRIVER, "_launcher": None}).items():
        monkeypatch.setattr(native, name, value)
    failed = Future()
    failed.set_exception(NotImplementedError())
    monkeypatch.setattr(native, "_build", _launcher() if is_native else failed)
    native._launcher = native.launcher() if is_native else None
    vars(gpu).update(launched=[], problems=[], context=0, status=0)
    forget_plans()
    yield gpu
    forget_plans()
    assert gpu.problems == []
