"""What a protected program shares with the world: its caches, but not its experiment trackers."""

import getpass
import os
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

OFFLINE_TRACKERS = {
    "WANDB_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "offline",
}
# Without these, MLflow keeps its runs in files, which are protected.
MLFLOW_SERVERS = ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI")

CACHE_VARIABLES = (
    "CUDA_CACHE_PATH",
    "CUPY_CACHE_DIR",
    "HF_DATASETS_CACHE",
    "HF_HUB_CACHE",
    "HF_XET_CACHE",
    "JAX_COMPILATION_CACHE_DIR",
    "NUMBA_CACHE_DIR",
    "PYTHONPYCACHEPREFIX",
    "PYTORCH_KERNEL_CACHE_PATH",
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "TRITON_CACHE_DIR",
    "VLLM_CACHE_ROOT",
)
# Not all of ~/.cache, since some projects keep their checkpoints there.
IN_THE_USERS_CACHE = (
    "clip",
    "flashinfer",
    "matplotlib",
    "miopen",
    "numba",
    "slowcase",
    "torch/kernels",
    "torch_extensions",
    "vllm",
    "whisper",
)
IN_HUGGING_FACES_HOME = ("assets", "datasets", "hub", "modules", "xet")


def with_trackers_offline(environment: Mapping[str, str]) -> dict[str, str]:
    """Return an environment in which experiment trackers send nothing to their servers."""
    kept = {name: value for name, value in environment.items() if name not in MLFLOW_SERVERS}
    return kept | OFFLINE_TRACKERS


def caches(environment: Mapping[str, str], projects: Iterable[Path]) -> list[Path]:
    """List the compile and download caches, leaving out any that holds one of the user's `projects`."""
    home = Path.home()
    users_cache = Path(environment.get("XDG_CACHE_HOME") or home / ".cache")
    hugging_face = Path(environment.get("HF_HOME") or users_cache / "huggingface")
    folders = [
        *(Path(environment[name]) for name in CACHE_VARIABLES if environment.get(name)),
        *(users_cache / name for name in IN_THE_USERS_CACHE),
        *(hugging_face / name for name in IN_HUGGING_FACES_HOME),
        Path(environment.get("TORCH_HOME") or users_cache / "torch") / "hub",
        Path(environment.get("TRITON_HOME") or home) / ".triton",
        home / ".nv",
        home / ".cupy",
    ]
    with suppress(KeyError, OSError):  # a container's user may have no name
        folders.append(Path(tempfile.gettempdir()) / f"torchinductor_{getpass.getuser()}")
    resolved = [Path(os.path.realpath(folder.expanduser())) for folder in folders]
    guarded = [project.resolve() for project in (*projects, home)]
    return [cache for cache in resolved if not any(project.is_relative_to(cache) for project in guarded)]
