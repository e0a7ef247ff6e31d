"""The rungs from a tutorial's kernel towards `matmul`, one idea a rung."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from slowcase_kernels.common.runtime import ROCM
from slowcase_kernels.gemm import plans, portable, split_fp32
from slowcase_kernels.gemm.portable import IN_BETWEEN, POWERS_OF_TWO, Tile

PLAIN = Tile(128, 128, warps=8, band=1)
Launcher = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Tile], None]


def _multiply(a: torch.Tensor, b: torch.Tensor, launch: Launcher, tiles: Sequence[Tile]) -> torch.Tensor:
    out = a.new_empty(len(a), b.shape[1])
    launch(a, b, out, portable.tile_for(out, tiles))
    return out


def _has_bulk_copies(a: torch.Tensor) -> bool:
    """Say whether the tensor's device has TMA. Triton's interpreter, on a CPU, counts as having it."""
    return not a.is_cuda or (not ROCM and torch.cuda.get_device_capability(a.device) >= (9, 0))


def plain(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Multiply with one tile for every size, and no bands."""
    return _multiply(a, b, portable.by_pointers, [PLAIN])


def tuned(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Multiply with the best tile whose sides are powers of two."""
    return _multiply(a, b, portable.by_pointers, POWERS_OF_TWO)


def persistent(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Multiply with one program for each SM, and bulk copies."""
    if not _has_bulk_copies(a):
        raise NotImplementedError("this GPU has no TMA")
    return _multiply(a, b, portable.by_descriptors, POWERS_OF_TWO)


def in_between(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Multiply with the best tile, which may be between two powers of two in width."""
    launch = portable.by_descriptors if _has_bulk_copies(a) else portable.by_pointers
    return _multiply(a, b, launch, POWERS_OF_TWO + IN_BETWEEN)


def in_double(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Multiply fp32 matrices with sums in fp64."""
    out = a.new_empty(len(a), b.shape[1])
    portable.by_pointers(a, b, out, split_fp32.IN_DOUBLE, in_double=True)
    return out


def split(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Multiply fp32 matrices in fp16 parts at every size. The public function leaves small ones to cuBLAS."""
    if not plans.hopper_sms(a.get_device()):
        raise NotImplementedError("the split kernel needs Hopper")
    out = a.new_empty(len(a), b.shape[1])
    split_fp32.multiply(a, b, out)
    return out


RUNGS = {"plain": plain, "tuned": tuned, "persistent": persistent, "in between": in_between}  # all Triton
FP32_RUNGS = {"fp64 sums": in_double, "split": split}


def compile_for_amd(tile: Tile, target: str, **options: int) -> Any:
    """Compile a rung's kernel as a launch on aligned, row-major fp16 matrices would. This needs no GPU."""
    import triton
    import triton.language as tl
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from slowcase_kernels.gemm import triton_kernels

    kernel = triton_kernels.by_pointers
    units = {"a_k": 1, "b_n": 1, "c_n": 1}
    constants = (
        tile.constants() | units | {"risks": None, "RAGGED": False, "SUM": tl.float32, "INDEX": tl.int32}
    )
    signature = {}
    for name in kernel.arg_names:
        if name in constants:
            signature[name] = "constexpr"
        elif name in ("a", "b", "c"):
            signature[name] = "*fp16"
        else:
            signature[name] = "i32"
    facts = {"i32": [["tt.divisibility", 16]], "*fp16": [["tt.divisibility", 16], ["tt.pointer_range", 32]]}
    hints = {(index,): facts[kind] for index, kind in enumerate(signature.values()) if kind in facts}
    return triton.compile(
        ASTSource(kernel, signature, constants, hints),
        target=GPUTarget("hip", target, 64),
        options={"num_warps": tile.warps, "num_stages": 2} | options,
    )
