"""A GPU with no memory, for torch, CuPy and Triton. Kernels are really compiled for it, and never run.

Its tensors are on torch's meta device, and read as zeros.
"""

import itertools
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import MagicMock

import torch

from slowcase.assembly import amd

GPU = torch.device("cuda", 0)
MATMULS = ("mm", "matmul", "__matmul__")
READS = ("cpu", "item", "tolist", "numpy", "__int__", "__float__", "__bool__", "__index__")
launched = []  # the names of our kernels, and "TF32" for a matmul of torch's that used it
_places = itertools.count(1)


class Card(NamedTuple):
    """The facts about a GPU that the code asks for."""

    name: str
    arch: str
    sms: int
    threads_per_sm: int
    shared_kib: int  # for one block
    gib: int
    l2_mib: int
    gbs: int

    def properties(self):
        """Return what `torch.cuda.get_device_properties` would."""
        digits = "94" if self.arch == "gfx942" else self.arch[3:]
        return SimpleNamespace(
            name=f"simulated {self.name}",
            major=int(digits[:-1]),
            minor=int(digits[-1]),
            gcnArchName=self.arch,
            multi_processor_count=self.sms,
            max_threads_per_multi_processor=self.threads_per_sm,
            shared_memory_per_block_optin=self.shared_kib << 10,
            shared_memory_per_multiprocessor=(self.shared_kib + 1) << 10,
            total_memory=self.gib << 30,
            L2_cache_size=self.l2_mib << 20,
            memory_clock_rate=self.gbs * 1000,
            memory_bus_width=4000,
            is_integrated=not self.gbs,
        )


def _is_hollow(value):
    is_meta = isinstance(value, torch.Tensor) and value.is_meta
    return is_meta and not hasattr(value.untyped_storage(), "is_on_no_device")


def _names_the_gpu(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


def _property(tensor, name):
    """Answer a question about where a hollow tensor is."""
    storage = tensor.untyped_storage()
    is_pinned = hasattr(storage, "is_pinned_memory")
    if name == "data_ptr":
        address = vars(storage).setdefault("address", next(_places) % (1 << 20) << 40)
        return address + tensor.storage_offset() * tensor.itemsize
    device = torch.device("cpu") if is_pinned else GPU
    answers = {"device": device, "is_cuda": not is_pinned, "get_device": -1 if is_pinned else 0}
    return answers.get(name, is_pinned)


class Hollow(torch.overrides.TorchFunctionMode):
    """A mode that puts the GPU's tensors on the meta device, and says that they are on the GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        kwargs = dict(kwargs or {})
        name = function.__self__.__name__ if name == "__get__" else name
        first = args[0] if args else None
        if function is torch.device:
            return function(*args, **kwargs)
        if name == "as_tensor" and hasattr(first, "__cuda_array_interface__"):
            return torch.empty(first.__cuda_array_interface__["shape"], device="meta")
        if _is_hollow(first):
            if name in ("device", "is_cuda", "is_cpu", "is_pinned", "get_device", "data_ptr"):
                return _property(first, name)
            if name in READS:
                return function(torch.zeros(first.shape, dtype=first.dtype), *args[1:])
            if name == "cuda":
                return torch.empty_like(first)
            if name == "equal":
                return True
            is_fp32_matmul = name in MATMULS and first.dtype == torch.float32
            if is_fp32_matmul and torch.backends.cuda.matmul.fp32_precision == "tf32":
                launched.append("TF32")
        if kwargs.pop("pin_memory", False):
            pinned = function(*args, **kwargs, device="meta")
            pinned.untyped_storage().is_pinned_memory = True
            return pinned
        if kwargs.get("device") == "meta":
            plain = function(*args, **kwargs)
            plain.untyped_storage().is_on_no_device = True
            return plain
        if _names_the_gpu(kwargs.get("device")) or isinstance(kwargs.get("device"), int):
            kwargs["device"] = "meta"
        return function(*("meta" if _names_the_gpu(value) else value for value in args), **kwargs)


def _torch(card):
    properties = card.properties()
    answers = {
        "is_available": True,
        "is_initialized": True,
        "current_device": 0,
        "device_count": 1,
        "get_device_properties": properties,
        "device": nullcontext(),
        "stream": nullcontext(),
        "max_memory_allocated": 0,
        "memory_allocated": 0,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)

    def capability(device=None):
        assert device != -1, "Invalid device id"
        return properties.major, properties.minor

    torch.cuda.get_device_capability = capability
    stream = MagicMock(cuda_stream=0)
    torch.cuda.Stream = torch.cuda.current_stream = torch.cuda.CUDAGraph = lambda *_, **__: stream
    torch.cuda.Event = lambda **_: MagicMock(elapsed_time=lambda _: 1.0)
    torch.cuda.synchronize = torch.cuda.reset_peak_memory_stats = torch.compiler.reset = lambda *_: None
    torch.cuda._sleep = lambda ticks: launched.append("spin_kernel")
    torch.compile = lambda function, **_: function
    torch._C._cuda_getCurrentRawStream = lambda *_: 0
    torch._C._cuda_hasPrimaryContext = lambda device: True
    torch.version.hip, torch.version.cuda = ("7.0", None) if card.arch.startswith("gfx") else (None, "13.0")
    Hollow().__enter__()


def _cupy(card):
    def launch(name, blocks, _y, _z, threads, _ty, _tz, shared_bytes, *_):
        assert 0 < blocks < 2**31 and threads <= 1024 and shared_bytes <= card.shared_kib << 10
        launched.append(name)

    def launch_together(name, blocks, *rest):
        assert blocks <= card.sms
        launch(name, blocks, *rest)

    def blocks_per_sm(name, threads, shared_bytes):
        return min(card.threads_per_sm // threads, ((card.shared_kib + 1) << 10) // (shared_bytes + 1024))

    def raw_kernel(source, name, options=()):
        from slowcase_kernels.common import compiler

        if card.arch.startswith("gfx"):
            amd.compile_source(source, card.arch, [])
        else:
            compiler.cubin(source, name, card.arch)
        return MagicMock(side_effect=lambda *_, **__: launched.append(f"{name}.kd"))

    cupy = sys.modules["cupy"] = MagicMock(__version__="14", RawKernel=raw_kernel)
    cupy.cuda.runtime.driverGetVersion = lambda: 13000
    cupy.cuda.driver = SimpleNamespace(
        moduleLoadData=lambda binary: binary,
        moduleGetFunction=lambda binary, name: name,
        funcSetAttribute=lambda *_: None,
        ctxGetCurrent=lambda: 1,
        launchKernel=launch,
        launchCooperativeKernel=launch_together,
        occupancyMaxActiveBlocksPerMultiprocessor=blocks_per_sm,
    )


def triton_driver(card):
    """Return a driver for Triton that compiles for the card, and only notes each launch."""
    from triton.backends.compiler import GPUTarget

    is_amd = card.arch.startswith("gfx")
    target = GPUTarget("hip", card.arch, 64) if is_amd else GPUTarget("cuda", int(card.arch[3:]), 32)
    return SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
        launcher_cls=lambda source, metadata: lambda *_: launched.append(metadata.name),
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": card.shared_kib << 10},
            load_binary=lambda *_: (1, 1, 0, 0, 1024),
            unload_module=lambda module: None,
        ),
    )


def install(card):
    """Put the card in place for the rest of the process. Call it before slowcase_kernels is imported."""
    import triton

    triton.runtime.driver.set_active(triton_driver(card))
    _cupy(card)
    _torch(card)
