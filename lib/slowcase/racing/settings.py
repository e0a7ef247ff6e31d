"""Collect what, beside the code and the machine, can change a time, so that `compare` can list it."""

import os
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata

import torch

from slowcase.casebook.recording import without_paths

# A fixed list, since an environment holds secrets.
VARIABLES = """
    CUDA_LAUNCH_BLOCKING CUDA_DEVICE_MAX_CONNECTIONS CUDA_MODULE_LOADING NVIDIA_TF32_OVERRIDE
    CUBLAS_WORKSPACE_CONFIG CUBLASLT_WORKSPACE_SIZE NCCL_ALGO NCCL_PROTO
    PYTORCH_ALLOC_CONF PYTORCH_CUDA_ALLOC_CONF PYTORCH_NO_CUDA_MEMORY_CACHING PYTORCH_TUNABLEOP_ENABLED
    TORCH_ALLOW_TF32_CUBLAS_OVERRIDE TORCH_BLAS_PREFER_CUBLASLT TORCH_CUDNN_V8_API_DISABLED
    TORCH_COMPILE_DISABLE TORCHDYNAMO_DISABLE TORCHINDUCTOR_MAX_AUTOTUNE TRITON_INTERPRET
    OMP_NUM_THREADS MKL_NUM_THREADS OPENBLAS_NUM_THREADS HIP_LAUNCH_BLOCKING AMD_SERIALIZE_KERNEL
""".split()  # noqa: SIM905
NVIDIA_LIBRARIES = ("nvidia-cublas", "nvidia-cudnn", "nvidia-nccl")
MODEL_LIBRARIES = ("transformers", "timm", "torchvision", "diffusers", "flash_attn", "xformers", "vllm")
GIT_TIMEOUT_SECONDS = 5


def _flags() -> dict[str, object]:
    """Return those of torch's global settings that can change a time."""
    cuda = torch.backends.cuda
    cudnn = torch.backends.cudnn
    return {
        "matmul.fp32_precision": cuda.matmul.fp32_precision,
        "matmul.allow_fp16_reduced_precision_reduction": cuda.matmul.allow_fp16_reduced_precision_reduction,
        "matmul.allow_bf16_reduced_precision_reduction": cuda.matmul.allow_bf16_reduced_precision_reduction,
        "cudnn.conv.fp32_precision": cudnn.conv.fp32_precision,  # type: ignore[attr-defined]
        "cudnn.enabled": cudnn.enabled,
        "cudnn.benchmark": cudnn.benchmark,
        "cudnn.deterministic": cudnn.deterministic,
        "flash_sdp_enabled": cuda.flash_sdp_enabled(),
        "mem_efficient_sdp_enabled": cuda.mem_efficient_sdp_enabled(),
        "cudnn_sdp_enabled": cuda.cudnn_sdp_enabled(),
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "anomaly_detection": torch.is_anomaly_enabled(),
        "grad_enabled": torch.is_grad_enabled(),
        "autocast": torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"),
        "default_dtype": torch.get_default_dtype(),
        "num_threads": torch.get_num_threads(),
    }


@cache
def _version(library: str) -> str | None:
    """Return the installed version of a library, whose package's name may end in a CUDA version."""
    for suffix in ("", "-cu13", "-cu12"):
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(library + suffix)
    return None


def _commit() -> str | None:
    """Return the commit of the repository that the current folder is in, or None."""
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--exclude=*"]
        git = subprocess.run(command, capture_output=True, text=True, timeout=GIT_TIMEOUT_SECONDS, check=True)
        return git.stdout.strip()
    return None


def current() -> dict[str, str]:
    """Return torch's flags, libraries' versions, environment variables and the commit, as they are now."""
    libraries = [*NVIDIA_LIBRARIES, *(name for name in MODEL_LIBRARIES if name in sys.modules)]
    settings = {f"torch {name}": value for name, value in _flags().items()}
    settings |= {library: _version(library) for library in libraries}
    settings |= {name: os.environ.get(name) for name in VARIABLES}
    settings["git commit"] = _commit()
    return {name: without_paths(str(value)) for name, value in settings.items() if value is not None}
