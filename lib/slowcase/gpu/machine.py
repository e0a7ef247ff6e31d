"""Facts about this machine, read from the device and its driver. No host name, serial or path."""

import platform
from contextlib import suppress
from functools import cache
from importlib import metadata
from typing import Any

import pynvml
import torch

from slowcase.model.measurements import Machine

THROTTLE_REASONS = 0x4 | 0x8 | 0x20 | 0x40 | 0x80  # NVML: power cap, slowdown, two thermal, power brake
THROTTLED_BELOW = 0.9  # of the boost clock; large matmuls touch the power cap all the time
LIBRARIES = ("torch", "triton", "cupy", "numpy", "nvidia-cuda-nvrtc")


@cache
def _nvml_handle(device: int) -> Any:
    """Return NVML's handle for one of torch's devices, or None where NVML is absent.

    It is found by UUID, since NVML's numbering ignores CUDA_VISIBLE_DEVICES.
    """
    for kind in ("GPU", "MIG"):
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            handle = pynvml.nvmlDeviceGetHandleByUUID(
                f"{kind}-{torch.cuda.get_device_properties(device).uuid}"
            )
            # An instance has no clocks of its own.
            return handle if kind == "GPU" else pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
    return None


def _clock_reasons(handle: Any) -> int:
    try:
        return int(pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle))
    except pynvml.NVMLError:  # older drivers have only the name that CUDA 14 drops
        return int(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle))


def is_throttled(device: int) -> bool:
    """Say whether power or heat is holding the clock well below its boost now."""
    handle = _nvml_handle(device)
    if handle is None:
        return False
    with suppress(pynvml.NVMLError):
        if _clock_reasons(handle) & THROTTLE_REASONS:
            clock = pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM)
            # Not NVML's maximum, which on a GeForce is a quarter above any clock that the card runs at.
            return bool(1e3 * clock < THROTTLED_BELOW * torch.cuda.get_device_properties(device).clock_rate)
    return False


def millijoules(device: int) -> int | None:
    """Return the board's energy counter, which moves about ten times a second, or None if NVML has none."""
    handle = _nvml_handle(device)
    if handle is not None:
        with suppress(pynvml.NVMLError):
            return int(pynvml.nvmlDeviceGetTotalEnergyConsumption(handle))
    return None


def sm_megahertz(device: int) -> int | None:
    """Return the SMs' clock now, or None if NVML does not tell."""
    handle = _nvml_handle(device)
    if handle is not None:
        with suppress(pynvml.NVMLError):
            return int(pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM))
    return None


def peak_gbs(device: int) -> float | None:
    """Return the memory's peak in GB/s: the bus width times the memory clock, at two transfers a cycle."""
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip or card.is_integrated:
        return None  # what the clock means there differs by memory type, and we cannot check it
    return float(2 * card.memory_clock_rate * 1e3 * card.memory_bus_width / 8 / 1e9) or None


@cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in LIBRARIES:
        for suffix in ("", "-cuda13x", "-cuda12x", "-rocm-7-0", "-cu12"):
            with suppress(metadata.PackageNotFoundError):
                versions[library] = metadata.version(library + suffix)
    return versions


def this_cpu() -> Machine:
    """Describe this machine without its GPU."""
    return Machine(f"{platform.machine()} CPU", dict(_versions()))


def this_machine() -> Machine:
    """Describe the current GPU, or the CPU if torch sees no GPU."""
    if not torch.cuda.is_available():
        return this_cpu()
    versions = dict(_versions())
    device = torch.cuda.current_device()
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        versions["hip"] = torch.version.hip
        arch = card.gcnArchName.split(":")[0]
    else:
        versions["cuda"] = str(torch.version.cuda)
        arch = f"sm_{card.major}{card.minor}"
    if _nvml_handle(device) is not None:
        versions["driver"] = pynvml.nvmlSystemGetDriverVersion()
    return Machine(
        card.name,
        versions,
        arch,
        card.multi_processor_count,
        card.max_threads_per_multi_processor,
        card.total_memory,
        card.L2_cache_size,
        peak_gbs(device),
    )
