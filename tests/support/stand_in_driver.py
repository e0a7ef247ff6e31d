"""A libcuda that lists made-up cards, for the parts of the command that only ask which there are."""

import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

# Against the real header, so that the signatures are the driver's. Card N of $CARDS has a UUID of bytes N,
# and compute capability N / 10. Card 13 is broken.
SOURCE = r"""
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static int cards[16], count;
CUresult cuInit(unsigned flags) {
    char *visible = getenv("CUDA_VISIBLE_DEVICES");
    for (char *word = strtok(strdup(visible ? visible : getenv("CARDS")), ","); word; word = strtok(0, ","))
        cards[count++] = atoi(word);
    return count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}
CUresult cuDeviceGetCount(int *answer) { *answer = count; return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = cards[ordinal]; return CUDA_SUCCESS; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    snprintf(name, size, device < 5 ? "Old card" : "New card");
    return device == 13 ? CUDA_ERROR_UNKNOWN : CUDA_SUCCESS;
}
CUresult cuDriverGetVersion(int *version) { *version = atoi(getenv("DRIVER")); return CUDA_SUCCESS; }
CUresult cuDeviceComputeCapability(int *major, int *minor, CUdevice device) {
    *major = device / 10, *minor = device % 10;
    return CUDA_SUCCESS;
}
#undef cuDeviceGetUuid
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) { return CUDA_ERROR_UNKNOWN; }
CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) { memset(uuid, device, 16); return CUDA_SUCCESS; }
"""


def install(folder, monkeypatch, cards):
    """Build the library, and make the processes that the test starts see these cards through it."""
    triton = find_spec("triton")
    if not triton:
        pytest.skip("needs Triton's copy of cuda.h")
    headers = Path(triton.origin).parent / "backends/nvidia/include"
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", f"-I{headers}", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder), prepend=":")
    monkeypatch.setenv("CARDS", cards)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
